"""The example notebook runs from a DataFrame to a tuned, calibrated and evaluated ONNX model."""

import json
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.support.factories import make_rows


def test_notebook_exports_a_tuned_calibrated_and_quantized_model(project_directory):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("onnxscript", reason="needs the extra `onnx`")
    pandas.DataFrame(make_rows(150, 5)).to_csv("rows.csv", index=False)
    parameters = {"DATA_FILE": "rows.csv", "MODEL": "model", "LEARNING_RATES": [1e-7, 3e-3], "UPDATES": 60}
    variables = {}

    for cell in json.loads((ROOT / "examples" / "dataframe_to_onnx.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), variables)
        if "parameters" in cell["metadata"].get("tags", ()):
            assert parameters.keys() <= variables.keys()
            variables |= parameters

    assert variables["arm"]["sweep"]["selected"] == {"lr": 3e-3}
    metadata = json.loads(Path("runs/notebook-onnx/lit_adapt.json").read_text())
    assert (metadata["quantized"], metadata["calibration"]["folded"]) == (True, True)
    assert variables["export"]["agreement"] > 0.95
    assert variables["evaluation"]["rows"] == 45
    assert variables["evaluation"]["metrics"]["accuracy"] > 0.85
