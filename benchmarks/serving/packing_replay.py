"""Packing against spreading, on the Azure traces and eight modelled H100s. All of it is simulated.

    python -m benchmarks.serving.packing_replay [--load 0.3] [--seeds 5]

The router is the gateway's own, and starts knowing nothing. The replicas are a decode-only model
of Llama 3.1 8B, from ML.ENERGY's measurements. The last table gives the gateway's own scaler each
trace at its real pace, as a fluid, to see when it declines to stop replicas.
"""

import argparse
import json
from statistics import mean

import numpy as np

from benchmarks.reference import shared_path
from benchmarks.serving.decode_model import Decoder, Measured, Replay
from wattshed.serve.load.trace import read_trace
from wattshed.serve.routing.router import Load, Router
from wattshed.serve.routing.scaling import Scaler
from wattshed.serve.slo import parse_slo

REPLICAS, IDLE_W, ITL_S, TTFT_S = 8, 121.7, 0.05, 1.0
SLO = parse_slo("ttft_p99=1s,itl_p99=50ms")
POLICIES = ("round-robin", "least-loaded", "pack")
STARTUP_S, IDLE_TIMEOUT_S = 30, 120


def h100_points() -> list[Measured]:
    rows = json.loads(shared_path("data/mlenergy/lm-arena-chat.json").read_text())["configurations"]
    return sorted(
        Measured(
            row["avg_batch_size"],
            row["output_throughput_tokens_per_sec"],
            row["avg_power_watts"],
            tuple(row[f"{name}_itl_ms"] / 1000 for name in ("median", "p90", "p95", "p99")),
        )
        for row in rows
        if (row["nickname"], row["gpu_model"], row["num_gpus"])
        == ("Llama 3.1 8B Instruct", "H100", 1)
    )


def azure_trace(name: str) -> list[tuple[float, int]]:
    trace = read_trace(str(shared_path(f"data/azure-llm-2023/AzureLLMInferenceTrace_{name}.csv")))
    return list(zip(trace.times_s, trace.output_tokens, strict=True))


def compare(trace: list[tuple[float, int]], tokens_per_s: float, h100: Decoder, seeds: int) -> None:
    seconds = sum(tokens for _, tokens in trace) / tokens_per_s
    arrivals = [(at_s * seconds / trace[-1][0], tokens) for at_s, tokens in trace]
    runs = {
        policy: [
            Replay(Router(policy, SLO, 1024), [h100] * REPLICAS, seed).run(arrivals)
            for seed in range(seeds)
        ]
        for policy in POLICIES
    }
    until_s = max(run.now_s for each in runs.values() for run in each)
    print(f"  {len(trace):,} requests in {seconds:.0f} s")
    print("  policy            kJ   saved (least)  p99 ITL (worst)  tokens in SLO  requests in SLO")
    baseline_j = mean(run.energy_j(until_s) for run in runs["round-robin"])
    for policy, each in runs.items():
        joules = [run.energy_j(until_s) for run in each]
        p99_ms = [run.gap_percentile_s(99) * 1000 for run in each]
        print(
            f"  {policy:<13}{mean(joules) / 1000:7.1f}"
            f"{1 - mean(joules) / baseline_j:8.1%} ({1 - max(joules) / baseline_j:5.1%})"
            f"{mean(p99_ms):7.1f} ms ({max(p99_ms):4.1f})"
            f"{mean(run.gaps_within(ITL_S) for run in each):15.2%}"
            f"{mean(run.requests_within(TTFT_S, ITL_S) for run in each):17.2%}"
        )


def scale(trace: list[tuple[float, int]], load: float, declines: bool) -> str:
    """Each second's tokens, over ten seconds, fill `load` of the replicas on average."""
    times_s, tokens = np.array(trace).T
    filled = np.convolve(np.bincount(times_s.astype(int), tokens), np.ones(10))[:-9]
    filled *= load * REPLICAS / filled.mean()
    scaler = Scaler(1, REPLICAS, IDLE_TIMEOUT_S)
    # With no time to start, nothing is a burst.
    scaler.startup_s = STARTUP_S if declines else 0
    scaler.need(0, REPLICAS)
    wanted, awake, declined = [REPLICAS] * STARTUP_S, [], 0
    for now_s, replicas in enumerate(filled):
        awake.append(min(wanted[-STARTUP_S:]))
        scaler.observe(now_s, Load(replicas, True, False), awake[-1], 0)
        wanted.append(scaler.wanted)
        declined += scaler.declining
    unserved, beyond_all = (
        np.maximum(filled - n, 0).sum() / filled.sum() for n in (awake, REPLICAS)
    )
    return (
        f"{mean(wanted):4.1f} replicas, {unserved - beyond_all:5.1%} of work waits for a start, "
        f"declining {declined / len(filled):.0%} of the time"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--load", type=float, default=0.3, help="share of output-token capacity")
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()
    points = h100_points()
    capacity = max(point.tokens_per_s for point in points if point.itl_s[-1] <= ITL_S)
    print(f"Simulated, decode only: {REPLICAS} H100s of {capacity:,.0f} tokens a second, {SLO}.")
    traces = {name: azure_trace(name) for name in ("conv", "code")}
    for name, trace in traces.items():
        print(f"{name} at {given.load:.0%} of capacity, spares warm, {given.seeds} seeds:")
        compare(
            trace, given.load * REPLICAS * capacity, Decoder("H100", IDLE_W, points), given.seeds
        )
    print(f"Stopping spares, with a start-up of {STARTUP_S} s and {IDLE_TIMEOUT_S} s of patience:")
    for name, trace in traces.items():
        print(f"  {name}, never declining: {scale(trace, given.load, False)}")
        print(f"  {name}, as shipped:      {scale(trace, given.load, True)}")


if __name__ == "__main__":
    main()
