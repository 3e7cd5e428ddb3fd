"""Seconds and peak memory of whole commands, cold and then with the compilation cache.

python benchmarks/commands.py [NAME ...]
"""

import json
import sys
import tempfile

from common import neurocoord

HIGH = ["--set", "controller.k2=20", "--set", "controller.mu1=20", "--set", "controller.mu2=5"]
MILD = ["--set", "agents.quadratic={uniform=[-0.2,0.2]}", "--set", "controller.k2=2"]


def team(followers):
    return [
        "simulate",
        "random-formations",
        *MILD,
        "--set",
        f"graph={{kind='grid',followers={followers},pin_every=10}}",
    ]


TWICE = {
    "help": ["--help"],
    "bad-file": ["simulate", "stabilization", "--set", "agents.mass=-1"],
    "simulate": ["simulate", "stabilization", *HIGH],
    "compare": ["compare"],
    "sweep-100k": ["sweep", "stabilization", *HIGH, "-n", 100_000],
    "team-1k": team(1000),
}
ONCE = {
    "team-10k": team(10_000),
    "sweep-1m": ["sweep", "stabilization", *HIGH, "-n", 1_000_000, "--out", "million"],
    "tune": ["tune", "random-formations", "--out", "tuned"],
    **{
        f"reproduce-{name}": ["reproduce", name]
        for name in ("stabilization", "surveillance", "random-formations", "kernel-consensus")
    },
}


def gist(report):
    if "policies" in report:
        return "; ".join(f"{name}: {gist(each)}" for name, each in report["policies"].items())
    if "instances" in report:
        medians = ", ".join(f"{name} {report['median'][name] or 0:.4g}" for name in ("error_integral", "peak_input"))
        undecided = f"{report['unresolved']} unresolved, {report['step_limit']} at the step limit"
        return f"{report['bounded_share']:.2%} bounded, {undecided}, {medians}, by {report['backend']}"
    return f"{report['status']} after {report['steps']} steps"


def main():
    for name in sys.argv[1:] or [*TWICE, *ONCE]:
        with tempfile.TemporaryDirectory() as folder:
            for state in ("cold", "warm")[: 1 + (name in TWICE)]:
                arguments = [*{**TWICE, **ONCE}[name], *["--json"] * (name != "help")]
                taken, memory, status, text = neurocoord(folder, *arguments)
                print(
                    f"{name:28} {state} {taken:7.2f} s {memory:5.2f} GB  exit "
                    f"{status}  {gist(json.loads(text)) if text[:1] == '{' else ''}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
