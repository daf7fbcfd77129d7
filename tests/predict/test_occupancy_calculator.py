import csv
import json
import subprocess
import sys

import pytest

from tests.shared_data import shared_path
from wattshed.cli.main import main
from wattshed.predict.occupancy.calculator import find_architecture, theoretical_occupancy


def occupancy(capsys, *words):
    assert main(["occupancy", *words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_it_matches_the_cuda_runtime_on_every_reference_row():
    with shared_path("data", "occupancy", "occupancy-reference.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 5000
    for row in rows:
        got = theoretical_occupancy(
            find_architecture(row["cc"]),
            int(row["block_size"]),
            int(row["regs_per_thread"]),
            int(row["static_smem"]) + int(row["dynamic_smem"]),
        )
        assert got.active_blocks_per_sm == int(row["active_blocks_per_sm"]), row
        assert got.occupancy == pytest.approx(float(row["occupancy"]), abs=1e-5), row
        assert got.limiter == row["limiter"], row
        assert got.block_registers == int(row["allocated_regs_per_block"]), row
        assert got.block_shared_bytes == int(row["allocated_smem_per_block"]), row


@pytest.mark.parametrize(
    ("launch", "blocks", "fraction", "limiter"),
    [
        ("--arch 8.0 --block 256 --registers 32", 8, 1, "warps+registers"),
        ("--arch sm_80 --block 16x16 --registers 128", 2, 0.25, "registers"),
        ("--arch A100 --block 128 --registers 32 --shared 48K", 3, 0.1875, "shared_memory"),
        ("--arch 7.5 --block 32 --registers 16", 16, 0.5, "blocks"),
        ("--arch 9.0 --block 1025 --registers 16", 0, 0, "warps"),
        ("--arch 6.1 --block 64 --registers 16 --shared 49153", 0, 0, "shared_memory"),
    ],
)
def test_a_launch_is_held_down_by_its_scarcest_resource(capsys, launch, blocks, fraction, limiter):
    got = occupancy(capsys, *launch.split())
    assert (got["active_blocks_per_sm"], got["occupancy"]) == (blocks, fraction)
    assert got["limiter"] == limiter


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--arch 5.2 --block 32 --registers 8", "6.0, 6.1"),
        ("--arch 8.0 --block 0 --registers 8", "not a number of threads"),
        ("--arch 8.0 --block 32 --registers 256", "from 0 to 255"),
        ("--arch 8.0 --block 32 --registers 8 --shared=-1", "not a size"),
        ("--arch 8.0 --block 32", "all of --arch, --block and --registers"),
        ("trace.json --block 32", "not both"),
    ],
)
def test_a_bad_launch_is_refused_with_its_cause(capsys, words, cause):
    assert main(["occupancy", *words.split()]) == 2
    assert cause in capsys.readouterr().err


def test_without_torch_occupancy_works_and_predict_names_its_extra():
    program = (
        "import sys; sys.modules['torch'] = None; from wattshed.cli.main import main\n"
        "assert main('occupancy --arch 8.0 --block 256 --registers 64'.split()) == 0\n"
        "sys.exit(main('predict timm:resnet50 --gpu A100'.split()))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "50.0%" in done.stdout
    assert done.returncode == 1
    assert 'pip install ".[predict]"' in done.stderr
