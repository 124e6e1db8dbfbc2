import pytest

from tests.support.hub import use_hub_cache, write_hub_cache

from .workspace import INPUT_PREFIXES, unpack_workspace


@pytest.fixture(scope="package")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released-inputs")
    unpack_workspace(directory, INPUT_PREFIXES)
    write_hub_cache(directory / "hub", directory / "models")
    return directory


@pytest.fixture
def released_inputs(input_directory, monkeypatch):
    """Work in the shared directory of data files, tiny models and saved settings."""
    monkeypatch.chdir(input_directory)
    use_hub_cache(input_directory / "hub", monkeypatch)


@pytest.fixture
def released_workspace(tmp_path, monkeypatch):
    """Work in a fresh copy of the runs and the cache that the release wrote."""
    directory = tmp_path / "workspace"
    unpack_workspace(directory, ("data", "paper/ai", "models", "settings", "runs", "cache"))
    monkeypatch.chdir(directory)
    return directory
