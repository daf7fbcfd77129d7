"""How long a first prediction takes, each in a process of its own."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

# The defaults of this class are those of Llama 2 7B.
_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
_CASES = {
    "ResNet-50, inference": ("timm", {}),
    "ResNet-50, training": ("timm", {"train": True}),
    "Llama 7B, inference": ("transformers", {"precision": "bf16"}),
    "Llama 7B, training": ("transformers", {"precision": "bf16", "train": True}),
}


def rows() -> Iterator[list[object]]:
    for name in _CASES:
        command = [sys.executable, "-m", __name__, name]
        yield [name, *json.loads(subprocess.check_output(command))]


def _measure(name: str, config: Path) -> list[str]:
    from wattshed.predict import predict
    from wattshed.predict.capture.libraries import import_library

    library, options = _CASES[name]
    import_library(library)
    model = ("timm:resnet50", None) if library == "timm" else (f"hf:{config}", "2048")
    imports_s, start = time.process_time(), time.perf_counter()
    predict(*model, "all", batch=8, **options)
    seconds = (imports_s, time.process_time() - imports_s, time.perf_counter() - start)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return [*(f"{value:.2f}" for value in seconds), f"{peak_mb:.0f}"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_text(json.dumps(_LLAMA))
        print(json.dumps(_measure(sys.argv[1], path)))
