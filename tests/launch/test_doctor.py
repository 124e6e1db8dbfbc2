"""`lit-adapt doctor`, the rejection of an unusable GPU, and the dependency ranges."""

import os
import tomllib
from importlib import metadata

import pytest
import torch
from packaging.requirements import Requirement

from lit_adapt import UserError
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.nn.hardware import choose_hardware
from tests.conftest import ROOT


@pytest.fixture
def install_command(tmp_path, monkeypatch):
    """Return a function that installs a fake nvidia-smi or SLURM command, in an otherwise empty PATH."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", "13.0")

    def install_script(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        os.chmod(tmp_path / name, 0o755)

    return install_script


def find_line(output, name):
    return next(line for line in output.splitlines() if name in line)


def test_a_driver_that_is_too_old_is_an_error_with_its_version_and_the_fix(install_command, monkeypatch):
    install_command("nvidia-smi", "echo 535.104.05")
    with pytest.raises(UserError, match=r"driver 535\.104\.05.*580 or later.*trainer\.accelerator=cpu"):
        choose_hardware(TrainerConfig())
    assert choose_hardware(TrainerConfig(accelerator="cpu")).device.type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_hardware(TrainerConfig()).device.type == "cpu"


def test_a_driver_without_a_gpu_is_no_error(install_command):
    install_command("nvidia-smi", "echo No devices were found; exit 6")
    assert choose_hardware(TrainerConfig()).device.type == "cpu"


def test_a_gpu_that_torch_has_no_kernels_for_is_an_error(monkeypatch):
    return_values = {
        "is_available": True,
        "device_count": 1,
        "get_arch_list": ["sm_75", "sm_100", "compute_120"],
    }
    for name, return_value in (
        return_values | {"get_device_capability": (7, 0), "get_device_name": "V100"}
    ).items():
        monkeypatch.setattr(torch.cuda, name, lambda return_value=return_value: return_value)
    with pytest.raises(UserError, match=r"no kernels for the V100.*CUDA 12\.6"):
        choose_hardware(TrainerConfig())


def test_doctor_passes_on_a_plain_cpu_and_leaves_no_files(install_command, run_cli, tmp_path):
    exit_status, output, _ = run_cli("doctor")
    assert (exit_status, output.splitlines()[-1]) == (0, "0 of 8 checks failed.")
    assert find_line(output, "File locks").startswith("ok")
    assert not list(tmp_path.iterdir())


def test_doctor_names_the_fix_for_each_failure(install_command, run_cli, monkeypatch):
    install_command("nvidia-smi", "echo 470.1")
    install_command("sbatch", "")
    install_command("sinfo", "echo short; echo long")
    monkeypatch.setattr("fcntl.flock", lambda *_: None)  # as on a file system that ignores locks
    monkeypatch.setattr("wandb.login", lambda **_: False)
    exit_status, output, _ = run_cli(
        "doctor", "slurm.partition=gpu", "wandb.project=study", "wandb.mode=online"
    )
    assert exit_status == 1
    fixes = {
        "GPU and driver": "Update the driver",
        "File locks": "Set cache_dir",
        "SLURM": "Choose from long, short",
        "W&B login": "wandb login",
    }
    for name, fix in fixes.items():
        assert find_line(output, name).startswith("FAILED")
        assert fix in find_line(output, name)


def test_the_dependency_ranges_contain_the_installed_versions_and_bound_lightning():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ranges = {requirement.name: requirement.specifier for requirement in map(Requirement, dependencies)}
    assert [name for name, specifier in ranges.items() if metadata.version(name) not in specifier] == []
    major, minor, *_ = metadata.version("lightning").split(".")
    assert f"{major}.{int(minor) + 1}" not in ranges["lightning"]
    assert "5.17" not in ranges["transformers"]  # it requires huggingface-hub<2
