"""The Python tracer on models that are not from transformers, its folder, and its package."""

import shutil
import subprocess
import sys
from pathlib import Path

import detcheck
import pytest
import torch
from test_tracer_support import read_all
from torch import nn

PACKAGE = Path(__file__).resolve().parents[2] / "probes/python"
IDS = torch.tensor([[5, 17, 42, 8], [9, 8, 7, 6], [1, 2, 3, 4]])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 16)
        self.mlp = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True))

    def forward(self, x):
        self.qkv(x)
        return None, x + self.mlp(x.flatten(0, 1)).view_as(x)


class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.embed = nn.Embedding(50, 8)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(8, 50)

    def forward(self, tokens, attention_mask=None):
        x = self.embed(tokens)
        for block in self.blocks:
            _, x = block(x=x)
        return self.head(x[:, -1:])


def test_name_map(tmp_path):
    model = Toy()
    names = {
        "blocks.0:input": "embed",
        "blocks.*.qkv": detcheck.Fused({"layers.*.q": 2, "layers.*.k": 1, "layers.*.v": 1}, 2),
        "blocks.*.mlp.0": "layers.*.up",
        "blocks.*.mlp": "layers.*.mlp_out",
        "blocks.*[1]": "layers.*.out",
        "": "logits",
    }
    with detcheck.trace(model, tmp_path, names=names):
        logits = model(IDS)
    for row, trace in zip(range(3), read_all(tmp_path), strict=True):
        assert trace.tokens == IDS[row].tolist()
        assert trace.metadata["engine"] == f"torch {torch.__version__}"
        assert trace.positions["logits"] == [3]
        x = model.embed(IDS[row])
        want = {"embed": x, "logits": logits[row]}
        for i, block in enumerate(model.blocks):
            qkv, up = block.qkv(x), block.mlp[0](x)
            x = x + up.relu()
            taps = {"q": qkv[:, [0, 1, 2, 3, 8, 9, 10, 11]], "k": qkv[:, [4, 5, 12, 13]]}
            taps |= {"v": qkv[:, [6, 7, 14, 15]], "up": up, "mlp_out": up.relu(), "out": x}
            want |= {f"layers.{i}.{kind}": rows for kind, rows in taps.items()}
        torch.testing.assert_close(trace.taps, want)


def test_incremental_calls_with_padding(tmp_path):
    model = Toy()
    mask = torch.tensor([[1, 1, 1, 1], [0, 0, 0, 1], [1, 0, 1, 1]])
    with detcheck.trace(model, tmp_path, names={"embed": "embed"}, incremental=True):
        model(IDS[:, :3], mask[:, :3])
        model(attention_mask=mask, tokens=IDS[:, 3:])
    traces = read_all(tmp_path)
    assert [trace.tokens for trace in traces] == [[5, 17, 42, 8], [6], [1, 3, 4]]
    for trace in traces:
        assert torch.equal(trace.taps["embed"], model.embed.weight[trace.tokens])


@pytest.mark.parametrize(
    ("options", "ids", "message"),
    [
        ({}, IDS, "Toy is not a transformers model: pass names="),
        ({"names": {"block.*": "layers.*.out"}}, IDS, r"no module for \['block.\*'\]"),
        ({"names": {"blocks.*": "out"}}, IDS, r"must both have one \*"),
        ({"names": {"head:in": "final_norm"}}, IDS, "should be PATH"),
        ({"names": {"blocks.*": "layers.*.out"}}, IDS, r"not a tensor.*\(NoneType, Tensor\)"),
        ({"names": {"head:input": "final_norm"}}, IDS, r"final_norm is \[3, 1, 8\]"),
        ({"names": {"embed": detcheck.Fused({"q": 1, "k": 2})}}, IDS, "8 columns do not divide"),
        ({"names": {"embed": "embed"}, "taps": ["logit"]}, IDS, r"matches \['logit'\]"),
        ({"names": {"embed": "embed"}}, IDS.float(), "must be token ids"),
    ],
)
def test_mistakes_are_named(options, ids, message, tmp_path):
    model = Toy()
    tracing = detcheck.trace(model, tmp_path, **options)
    with pytest.raises(detcheck.TraceError, match=message), tracing:
        model(ids)
    assert list(tmp_path.iterdir()) == []
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_a_module_that_runs_twice_is_refused(tmp_path):
    model = Toy()
    model.blocks[1] = model.blocks[0]
    tracing = detcheck.trace(model, tmp_path, names={"blocks.*.mlp": "layers.*.mlp_out"})
    with pytest.raises(detcheck.TraceError, match="mlp_out is computed twice"), tracing:
        model(IDS)


def test_traces_are_replaced_only_on_request(tmp_path):
    model, folder = Toy(), tmp_path / "new" / "folder"

    def record(ids, **options):
        with detcheck.trace(model, folder, names={"embed": "embed"}, **options):
            model(ids)

    record(IDS)
    with pytest.raises(detcheck.TraceError, match="already holds traces"):
        record(IDS[2:])
    with pytest.raises(IndexError):
        record(IDS + 100, overwrite=True)
    assert len(read_all(folder)) == 3

    (folder / "model.safetensors").write_text("not a trace")
    record(IDS[2:], overwrite=True)
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1
    (folder / "model.safetensors").unlink()
    assert [trace.tokens for trace in read_all(folder)] == [[1, 2, 3, 4]]


def test_installed_package_works_without_transformers(tmp_path):
    source, site = shutil.copytree(PACKAGE, tmp_path / "source"), tmp_path / "site"
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *offline, "--target", site, source]
    subprocess.run(pip, check=True)
    script = """
import sys, torch, detcheck
model = torch.nn.Embedding(9, 4)
with detcheck.trace(model, "../traces", names={"": "embed"}):
    model(torch.tensor([[3, 1]]))
print(detcheck.__file__, "transformers" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=site, text=True)
    assert printed == f"{site}/detcheck/__init__.py False\n"
    assert [trace.tokens for trace in read_all(tmp_path / "traces")] == [[3, 1]]
    for path in [*PACKAGE.glob("detcheck/**/*.py"), PACKAGE / "detcheck/py.typed"]:
        assert (site / path.relative_to(PACKAGE)).exists()
