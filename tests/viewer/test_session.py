"""The viewer's request through a real adapter and debugpy."""

import base64

import pytest

from tests.support.dap import Client
from tests.support.dap_connection import Refused

PROGRAM = """\
import torch

x = torch.tensor([[1.0, -1.0], [4.0, 9.0]])
roots = x.sqrt()
print("finished", roots.isnan().sum().item())
"""
PLANE = {"index": [0, 0], "rows": 0, "columns": 1}


@pytest.mark.slow
def test_the_viewer_reads_an_operation_s_output_and_sets_off_no_breakpoint(tmp_path):
    program = tmp_path / "roots.py"
    program.write_text(PROGRAM)
    with Client() as client:
        client.launch(program, filters=["new_nan"])
        stop = client.wait_for_stop()

        def view(expression, **query):
            return client.request("torchDap/view", frameId=stop.frame_id, expression=expression, query=query)

        output = stop.scope("Operation")["output"]["evaluateName"]
        assert view(output, kind="describe")["counts"] == {"nan": 1, "+inf": 0, "-inf": 0}
        area = {"top": 0, "left": 0, "height": 2, "width": 2}
        tile = view(output, kind="tile", plane=PLANE, area=area, block=[1, 1], low=1, high=3)
        assert list(base64.b64decode(tile["levels"])) == [0, 255, 126, 252]
        assert view("x.log()", kind="find", special="nan")["index"] == [0, 1]
        with pytest.raises(Refused, match="nowhere"):
            view("nowhere", kind="describe")
        with pytest.raises(Refused, match="expression must be of type str"):
            view(None, kind="describe")

        stop.resume()
        assert client.wait_for_exit() == 0
        assert "finished 1" in client.output()
