import json
import sys
from pathlib import Path

import pytest

from benchmarks.prediction import scripts
from benchmarks.prediction.scripts.__main__ import FIGURES, SCRIPTS
from wattshed.cli.main import main
from wattshed.config.profile_file import read_profile
from wattshed.model.machines.gpu_specs import GPUS
from wattshed.predict.script.step_count import StepCounter


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "lab").mkdir()
    monkeypatch.chdir(tmp_path / "lab")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(*words):
        status = main(["predict", "--json", *words])
        out, errors = capsys.readouterr()
        if "was not run" in errors:
            pytest.skip(errors)
        return json.loads(out) if status == 0 else errors

    return run


@pytest.mark.parametrize(("name", "steps"), list(zip(SCRIPTS, (24, 60, 40), strict=True)))
def test_a_script_gives_the_step_of_its_factory_and_leaves_no_file(run, name, steps):
    text = Path(scripts.__file__).with_name(name).read_text()
    Path(name).write_text(text.replace("logging_steps=1", "logging_steps=1, save_steps=1"))
    script = run("--save-profile", "../job.json", "--", sys.executable, name)
    assert [path.name for path in Path().iterdir()] == [name]
    own = script["predictions"][0]
    factory = run(f"{name}:factory", "--train", "--gpu", own["gpu"], *SCRIPTS[name])
    for figure in FIGURES:
        wanted = (factory | factory["predictions"][0])[figure]
        assert (script | own)[figure] == pytest.approx(wanted, rel=0.02), figure
    for fact in ("batch", "accumulate", "precision", "parameters"):
        assert script[fact] == factory[fact]
    profile = read_profile("../job.json").profile
    assert (script["steps"], profile.work, len(profile.curves)) == (steps, steps, len(GPUS))


SHARED_KEYS = """
import torch
class Net(torch.nn.Linear):
    def forward(self, x):
        query = super().forward(x)
        key = query[:, :2]
        return torch.nn.functional.scaled_dot_product_attention(query, key, key, enable_gqa=True)
def factory():
    return Net(64, 64).half(), torch.empty(1, 8, 32768, 64).half()
if __name__ == "__main__":
    net, x = (each.cuda() for each in factory())
    optimizer = torch.optim.SGD(net.parameters())
    for _ in range(3):
        net(x).mean().backward()
        optimizer.step()
"""


@pytest.mark.parametrize("what", [["net.py:factory", "--train"], ["--", sys.executable, "net.py"]])
def test_attention_that_an_older_gpu_cannot_fuse_takes_its_memory_there(run, what):
    Path("net.py").write_text(SHARED_KEYS)
    found = run("--gpu", "T4,RTX 3090,V100", *what)["predictions"]
    assert [one["fits"] for one in found] == [False, True, False]


def test_a_script_that_branches_on_activations_is_told_the_line(run):
    Path("train.py").write_text(
        """import torch
class Gate(torch.nn.Linear):
    def forward(self, x):
        return x if super().forward(x).sum() > 0 else -x
print("about to start")
Gate(4, 4).cuda()(torch.ones(4).cuda())
"""
    )
    errors = run("--gpu", "T4", "--", sys.executable, "train.py")
    assert "train.py, line 4: it reads the values in a tensor" in errors
    assert "about to start" in errors


def test_an_epoch_s_short_last_batch_does_not_stand_for_all(run):
    Path("train.py").write_text(
        """import torch
model = torch.nn.Linear(100, 10, bias=False).cuda()
optimizer = torch.optim.SGD(model.parameters())
loader = torch.utils.data.DataLoader(torch.ones(65, 100), 64)
for x in loader:
    model(x.cuda()).sum().backward()
    optimizer.step()
"""
    )
    step = run("--gpu", "T4", "--", sys.executable, "train.py")
    assert (step["batch"], step["steps"]) == (64, 2)
    assert step["flops"] == pytest.approx(2 * 2 * 64 * 100 * 10, rel=0.1)


def test_a_script_in_older_idioms_is_traced_until_it_gives_up(run):
    Path("train.py").write_text(
        """import sys, torch
from torch.nn.utils import rnn
torch.autograd.set_detect_anomaly(True)
lstm, head = torch.nn.LSTM(4, 6, batch_first=True).to(0), torch.nn.LazyLinear(2).cuda()
optimizer = torch.optim.SGD([*lstm.parameters(), *head.parameters()])
noise = torch.randn(2, 5, 4, device=torch.device(0), generator=torch.Generator("cuda"))
x = noise + torch.ones(4).type(torch.cuda.FloatTensor) + torch.cuda.FloatTensor(4).fill_(1)
packed = rnn.pack_padded_sequence(x, [3, 5], batch_first=True, enforce_sorted=False)
output, lengths = rnn.pad_packed_sequence(lstm(packed)[0], batch_first=True)
head(output).sum().backward()
optimizer.step()
sys.exit(f"{list(output.shape)} {lengths.tolist()} {head.weight.grad.device}")
"""
    )
    errors = run("--gpu", "T4", "--", sys.executable, "train.py")
    assert "it exited with '[2, 5, 6] [3, 5] cuda:0'" in errors


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--batch 4 -- python train.py", "--batch does not go with a script"),
        ("timm:resnet18 -- python train.py", "give one of"),
        ("python train.py", "put -- before its command"),
        ("--calibrate --time-limit 5m", "--time-limit does not go with --calibrate"),
        ("--gpu T4", "give one of"),
    ],
)
def test_a_script_is_given_alone_after_two_dashes(run, words, cause):
    assert cause in run(*words.split())


@pytest.mark.parametrize(
    ("loops", "steps", "is_doubted"),
    [
        ("for e in range(2, 5):\n for b in tqdm(loader): update()", 30, False),
        ("def epoch():\n for b in zip(loader, 'abcd'): update()\nfor e in 'ab': epoch()", 8, False),
        ("for i in range(0, 100, 10): update()", 10, False),
        ("for i in range(100):\n if i % 4 == 3: update()", 25, False),
        ("for e in 'ab':\n for i, b in enumerate(loader):\n  if i % 2: update(2)", 10, False),
        ("n = 0\nwhile n < 70:\n update()\n n += 1", 70, False),
        ("n = 0\nwhile 1:\n for b in loader:\n  n += 1; update()\n  if n >= 25: return", 25, False),
        ("for e in 'abc':\n for i in range(9):\n  if i == 4: break\n  update()", 12, False),
        ("for e in range(9):\n for b in loader: update()\n if stalled(): break", 90, True),
        ("for e in range(5):\n losses = [update() for b in loader]", 50, False),
        ("data = loader\nfor e in range(5):\n list(\n  update() for b in data\n )", 50, False),
        ("def f(_):\n for b in loader: update()\nf([e for e in 'abc'])", 10, False),
        ("for e in range(5): list(map(update, [1] * 10))", None, True),
        ("for e in 'ab':\n for k in range(4):\n  if k == 3: update(4)", 2, False),
        ("for e in 'abc':\n for p in ['train', 'val']:\n  for b in loader: update()", 30, False),
        ("for i in range(3): update()\nfor b in loader: update()", 3, True),
        ("def fit(n):\n for i in range(n): update()\nfit(3)\nfit(90)", 3, True),
        ("for b in iter(int, 1): update()", None, True),
        ("while True: update()", None, True),
    ],
)  # fmt: skip
def test_steps_are_counted_from_the_loops_around_the_update(tmp_path, loops, steps, is_doubted):
    counter, counts = StepCounter(), []

    def update(batches=1):
        counts.append(counter.count(batches))
        if len(counts) == 2:
            raise InterruptedError

    path = tmp_path / "train.py"
    path.write_text("def main():\n " + loops.replace("\n", "\n "))
    names = {"update": update, "loader": [0] * 10, "tqdm": iter}
    exec(compile(path.read_text(), path, "exec"), names)
    with pytest.raises(InterruptedError):
        names["main"]()
    assert (counts[1][0], bool(counts[1][1])) == (steps, is_doubted)
