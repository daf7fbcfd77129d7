"""The makers' specifications of common GPUs, found by the names that people and NVML use."""

import re
from functools import lru_cache
from math import cbrt

from msgspec import Struct


class GpuSpec(Struct, frozen=True):
    """One GPU as its data sheet has it. Rates are dense peaks at the boost clock.

    `fp16_flop_per_s` is the rate of half-precision matrix products that accumulate in FP32, as the
    frameworks' do. A GPU with no faster path for TF32 or FP16 has its FP32 rate there.
    """

    name: str
    capability: tuple[int, int]
    sm_count: int
    clock_hz: float
    memory_bytes: int
    bandwidth_bytes_per_s: float
    l2_bytes: int
    tdp_w: float
    fp32_flop_per_s: float
    tf32_flop_per_s: float
    fp16_flop_per_s: float

    @property
    def product(self) -> str:
        """What the variants of one GPU share: "a100" for every A100."""
        return _parts(self.name)[0]

    @property
    def speed(self) -> float:
        """A guess at how fast it runs a job, to be compared only with another GPU's.

        A job is bound by some mix of these three rates, so this is their geometric mean.
        """
        return cbrt(self.fp32_flop_per_s * self.fp16_flop_per_s * self.bandwidth_bytes_per_s)


# The first variant of a product is the one that its bare name means. Memory is what NVML reports.
# The K80 is one of its board's two dies, which is what a program sees.
_TABLE = """
name                 cc   SMs   MHz     MiB  GB/s  L2MiB     W   FP32   TF32   FP16
K80                  3.7   13   875   11441   240    1.5   149    4.4    4.4    4.4
P100 PCIe 16GB       6.0   56  1329   16384   732    4     250    9.5    9.5   19.1
P100 PCIe 12GB       6.0   56  1329   12288   549    3     250    9.5    9.5   19.1
P100 SXM2 16GB       6.0   56  1480   16384   732    4     300   10.6   10.6   21.2
P4                   6.1   20  1114    7680   192    2      75    5.7    5.7    5.7
P40                  6.1   30  1531   23040   346    3     250   11.8   11.8   11.8
GTX 1080 Ti          6.1   28  1582   11264   484    2.75  250   11.3   11.3   11.3
TITAN Xp             6.1   30  1582   12288   548    3     250   12.1   12.1   12.1
TITAN V              7.0   80  1455   12288   653    4.5   250   14.9   14.9  110
V100 SXM2 16GB       7.0   80  1530   16384   900    6     300   15.7   15.7  125
V100 SXM2 32GB       7.0   80  1530   32768   900    6     300   15.7   15.7  125
V100 PCIe 16GB       7.0   80  1380   16384   900    6     250   14.1   14.1  112
V100 PCIe 32GB       7.0   80  1380   32768   900    6     250   14.1   14.1  112
V100S PCIe 32GB      7.0   80  1597   32768  1134    6     250   16.4   16.4  130
T4                   7.5   40  1590   15360   320    4      70    8.1    8.1   65
RTX 2070 SUPER       7.5   40  1770    8192   448    4     215    9.1    9.1   36.3
RTX 2080 SUPER       7.5   48  1815    8192   496    4     250   11.2   11.2   44.6
RTX 2080 Ti          7.5   68  1545   11264   616    5.5   250   13.4   13.4   53.8
TITAN RTX            7.5   72  1770   24576   672    6     280   16.3   16.3  130.5
Quadro RTX 6000      7.5   72  1770   24576   672    6     260   16.3   16.3  130.5
Quadro RTX 8000      7.5   72  1770   49152   672    6     260   16.3   16.3  130.5
A30                  8.0   56  1440   24576   933   24     165   10.3   82    165
A100 SXM4 40GB       8.0  108  1410   40960  1555   40     400   19.5  156    312
A100 SXM4 80GB       8.0  108  1410   81920  2039   40     400   19.5  156    312
A100 PCIe 40GB       8.0  108  1410   40960  1555   40     250   19.5  156    312
A100 PCIe 80GB       8.0  108  1410   81920  1935   40     300   19.5  156    312
A10                  8.6   72  1695   23028   600    6     150   31.2   62.5  125
A10G                 8.6   80  1710   23028   600    6     300   35     35     70
A40                  8.6   84  1740   46068   696    6     300   37.4   74.8  149.7
RTX A4000            8.6   48  1560   16376   448    4     140   19.2   38.3   76.7
RTX A5000            8.6   64  1695   24564   768    6     230   27.8   55.5  111.1
RTX A6000            8.6   84  1800   49140   768    6     300   38.7   77.4  154.8
RTX 3060             8.6   28  1777   12288   360    3     170   12.7   12.7   25.5
RTX 3070             8.6   46  1725    8192   448    4     220   20.3   20.3   40.6
RTX 3080             8.6   68  1710   10240   760    5     320   29.8   29.8   59.5
RTX 3090             8.6   82  1695   24576   936    6     350   35.6   35.6   71.2
L4                   8.9   58  2040   23034   300   48      72   30.3   60    121
L40                  8.9  142  2490   46068   864   96     300   90.5   90.5  181
L40S                 8.9  142  2520   46068   864   96     350   91.6  183    362
RTX 6000 Ada         8.9  142  2505   49140   960   96     300   91.1  182    364
RTX 4080             8.9   76  2505   16376   717   64     320   48.7   48.7   97.5
RTX 4080 SUPER       8.9   80  2550   16376   736   64     320   52.2   52.2  104.4
RTX 4090             8.9  128  2520   24564  1008   72     450   82.6   82.6  165.2
H100 SXM5 80GB       9.0  132  1980   81559  3352   50     700   66.9  494.7  989.4
H100 PCIe 80GB       9.0  114  1755   81559  2039   50     350   51.2  378    756
H100 NVL 94GB        9.0  132  1785   95830  3938   50     400   60.3  417.5  835
H200 SXM5 141GB      9.0  132  1980  143771  4800   50     700   66.9  494.7  989.4
H200 NVL 141GB       9.0  132  1785  143771  4800   50     600   60.3  417.5  835
RTX 5080            12.0   84  2617   16303   960   64     360   56.3   56.3  112.6
RTX 5090            12.0  170  2407   32607  1792   96     575  104.8  104.8  209.5
RTX PRO 6000        12.0  188  2617   97887  1792  128     600  126    251.9  503.8
RTX PRO 6000 Max-Q  12.0  188  2280   97887  1792  128     300  109.7  219.5  438.9
B200                10.0  148  1965  183359  7700  126    1000   74.4 1125   2250
"""

_MAX_NAME_LENGTH = 100
_MEMORY = re.compile(r"(?<![a-z\d])(\d{1,3}) ?gi?b?(?![a-z\d])")
# NVML's name for the H100's SXM board gives its memory type instead: "NVIDIA H100 80GB HBM3".
_BOARD = re.compile(r"sxm\d?|hbm3e?|pci ?e|nvl")
_FILLER = re.compile(
    r"nvidia|geforce|tesla|quadro|(?<!titan)[rg]tx|generation|blackwell|workstation|edition"
)


def _spec(row: str) -> GpuSpec:
    name, capability, *figures = row.rsplit(maxsplit=10)
    major, minor = capability.split(".")
    sms, mhz, mib, gb_per_s, l2_mib, watts, *tflops = map(float, figures)
    return GpuSpec(
        name,
        (int(major), int(minor)),
        int(sms),
        mhz * 1e6,
        int(mib) * 2**20,
        gb_per_s * 1e9,
        int(l2_mib * 2**20),
        watts,
        *(rate * 1e12 for rate in tflops),
    )


GPUS: tuple[GpuSpec, ...] = tuple(map(_spec, _TABLE.strip().splitlines()[1:]))


@lru_cache(1024)
def find_gpu(name: str) -> GpuSpec | None:
    """The GPU that "A100", "rtx4090" or "Tesla V100-PCIE-32GB" means, or None if it is unknown."""
    if len(name) > _MAX_NAME_LENGTH:
        return None
    product, board, memory_gb = _parts(name)
    for gpu in GPUS:
        its_product, its_board, its_memory_gb = _parts(gpu.name)
        if product != its_product or (board and its_board and board != its_board):
            continue
        # A box counts the memory that error correction and the driver take.
        if memory_gb is None or (
            memory_gb == its_memory_gb
            if its_memory_gb
            else 0 <= memory_gb - gpu.memory_bytes / 2**30 <= 0.08 * memory_gb
        ):
            return gpu
    return None


def nearest_gpu_names(name: str) -> list[str]:
    """The three known names that are most like `name`, the nearest first."""
    from difflib import SequenceMatcher

    text = name[:_MAX_NAME_LENGTH].lower()

    def similarity(gpu: GpuSpec) -> float:
        product = SequenceMatcher(None, _parts(text)[0], gpu.product).ratio()
        return product + SequenceMatcher(None, text, gpu.name.lower()).ratio() / 2

    return [gpu.name for gpu in sorted(GPUS, key=similarity, reverse=True)[:3]]


@lru_cache(1024)
def _parts(name: str) -> tuple[str, str | None, int | None]:
    """A name's product, its board and its gigabytes, where it has them."""
    text = re.sub(r"[^a-z\d]+", " ", name.lower())
    board = _BOARD.search(text)
    text = _BOARD.sub(" ", text)
    memory = _MEMORY.search(text)
    product = _FILLER.sub("", _MEMORY.sub("", text).replace(" ", ""))
    return (
        product,
        board[0][:3].replace("hbm", "sxm") if board else None,
        int(memory[1]) if memory else None,
    )
