"""A sweep in a folder, stored chunk by chunk, so that it can resume, grow, and exceed the memory."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from neurocoord_jax.analysis.designs import design_intervals
from neurocoord_jax.analysis.sequential import StoppingRule, add_costs, is_narrow
from neurocoord_jax.analysis.statistics import summarise_parts
from neurocoord_jax.control.contract import Controller
from neurocoord_jax.engine.batching import Costs, Gathering
from neurocoord_jax.engine.progress import Outcome
from neurocoord_jax.exceptions import InputError
from neurocoord_jax.files import archive, folders
from neurocoord_jax.files.identity import check_same, digest, identity
from neurocoord_jax.problem.scenario import Scenario
from neurocoord_jax.simulation.keeping import Kept
from neurocoord_jax.simulation.record import identify
from neurocoord_jax.simulation.sampling import Sampler, drawn_parameters, undefined_starts, warn_of_undefined_starts
from neurocoord_jax.simulation.simulate import Run
from neurocoord_jax.simulation.sweep import Job, OnProgress, Sweep, check_parameters, check_size
from neurocoord_jax.system.metrics import Metrics

RUNS = "runs"
"""The folder, within a sweep's, of the runs that were kept whole."""
_PARAMETER = "parameter:"
_ENDING = ("status", "end_time", "steps", "growing", "discrepancy")
"""What a chunk holds for each run, besides its metrics."""


def _columns(runs: Outcome | Sweep) -> dict[str, np.ndarray]:
    return {**{name: getattr(runs, name) for name in _ENDING}, **runs.metrics.measured()}


def _parameter_columns(parameters: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {f"{_PARAMETER}{name}": values for name, values in parameters.items()}


def _from_columns(columns: dict[str, np.ndarray], numbers: np.ndarray, record: dict[str, Any]) -> Sweep:
    ending: dict[str, Any] = {name: columns[name] for name in _ENDING}
    parameters = {name.removeprefix(_PARAMETER): x for name, x in columns.items() if name.startswith(_PARAMETER)}
    metrics = {name: x for name, x in columns.items() if name not in _ENDING and not name.startswith(_PARAMETER)}
    return Sweep(**ending, metrics=Metrics.of(metrics), record=record, numbers=numbers, parameters=parameters)


class StoredSweep:
    """The chunks of a folder that are whole. Reading them never runs code.

    >>> import jax, neurocoord_jax as nc
    >>> scenario = nc.load_scenario("kernel-consensus", {"duration": 1})
    >>> _ = sweep_to("stored", scenario, nc.Consensus(), 8, jax.random.key(0))
    >>> len(StoredSweep("stored").load())
    8
    """

    def __init__(self, folder: str | Path, n: int | None = None) -> None:
        self.folder, self.manifest = Path(folder), folders.read_manifest(Path(folder))
        self.wanted = self.manifest["instances"] if n is None else n
        self.costs = Costs()
        """Of the call to `sweep_to` that returned this, if one did."""
        self.runs: dict[int, Run] = {}
        """Those that this call kept whole, by instance number. They are also saved in the folder."""

    @property
    def record(self) -> dict[str, Any]:
        """The job, and the rule by which it stopped if it had one."""
        stopping = {"stopping": self.manifest["stopping"]} if "stopping" in self.manifest else {}
        return {**self.manifest["record"], **stopping}

    def _path(self, start: int) -> Path:
        return self.folder / f"chunk-{start:010d}.npz"

    def chunk(self, start: int) -> dict[str, np.ndarray]:
        """A chunk's arrays; none if it is missing, or if its checksums show damage."""
        try:
            header, arrays = archive.load(self._path(start), "sweep chunk")
        except InputError:
            return {}
        if (header.get("start"), header.get("job")) != (start, self.manifest["job"]):
            return {}
        # Runs of format 1 were checked for neither growth nor accuracy.
        arrays.setdefault("growing", np.zeros_like(arrays["status"], bool))
        arrays.setdefault("discrepancy", np.full_like(arrays["end_time"], np.nan))
        return arrays

    def parts(self) -> Iterator[Sweep]:
        """The stored runs, a chunk at a time."""
        for start in range(0, self.wanted, self.manifest["chunk"]):
            if arrays := {name: rows[: self.wanted - start] for name, rows in self.chunk(start).items()}:
                numbers = np.arange(start, start + len(arrays["status"]))
                yield _from_columns(arrays, numbers, self.record)

    def summary(self) -> dict[str, Any]:
        """As `summarise`, with exact quantiles, in the memory of one chunk. `partial` says if runs are missing."""
        summary = summarise_parts(self.parts, self.costs) | design_intervals(self.parts())
        return {**summary, "wanted": self.wanted, "partial": summary["instances"] < self.wanted}

    def load(self, most: int | None = None) -> Sweep:
        """The stored runs in memory; with `most`, only the first so many, which are a random sample."""
        parts: list[Sweep] = []
        for part in self.parts():
            parts.append(part)
            if most is not None and sum(map(len, parts)) >= most:
                break
        if not parts:
            raise InputError(f"{self.folder} holds no finished runs yet")
        # An interrupted call may have added the parameters to only some chunks.
        whole = all(part.parameters for part in parts)
        pieces = [_columns(part) | (_parameter_columns(part.parameters) if whole else {}) for part in parts]
        columns = {name: np.concatenate([piece[name] for piece in pieces])[:most] for name in pieces[0]}
        numbers = np.concatenate([part.instances for part in parts])[:most]
        return _from_columns(columns, numbers, {**self.record, "wanted": self.wanted})


def _record(job: Job) -> dict[str, Any]:
    """All that must agree for a stored sweep to be continued."""
    record = {**archive.environment(), **identify(job.scenario, job.controller, job.key), **job.design}
    return json.loads(json.dumps(record))


def _claim(folder: Path, job: Job, chunk: int, overwrite: bool, rule: StoppingRule | None) -> None:
    """Start a folder, or check that it holds this job."""
    record = _record(job)
    manifest = {
        "format": folders.FORMAT,
        "job": digest(identity(record)),
        "instances": int(job.n),
        "chunk": int(chunk),
        "record": record,
    }
    if overwrite:
        folders.remove_results(folder)
        for path in (folder / RUNS).glob("instance-*.nc"):
            path.unlink()
    elif (folder / folders.MANIFEST).exists():
        stored = folders.read_manifest(folder)
        check_same(f"{folder} holds another sweep", stored["record"], record)
        if job.n > stored["instances"]:
            stored.pop("stopping", None)
        # The limits for success may change, since the stored metrics do not depend on them.
        stored["record"] = {**stored["record"], **{name: record[name] for name in ("scenario", "success")}}
        manifest = {**stored, "instances": max(int(job.n), stored["instances"])}
    elif any(not path.name.startswith(".") for path in folder.iterdir()):
        raise InputError(f"{folder} already holds other files: choose another folder, or pass --overwrite")
    for leftover in folder.glob(".partial-*"):
        leftover.unlink()
    if rule is not None:
        manifest["stopping"] = rule.record
    if job.keep_parameters:
        manifest["parameters"] = True
    folders.write_manifest(folder, manifest)


def _save(stored: StoredSweep, start: int, arrays: dict[str, np.ndarray]) -> None:
    header = {"start": start, "job": stored.manifest["job"]}
    archive.save(stored._path(start), "sweep chunk", header, arrays, overwrite=True)


def _write(stored: StoredSweep, start: int, new: Gathering) -> None:
    arrays = _columns(new.outcome)
    if new.numbers.start > start:
        earlier = stored.chunk(start)
        arrays = {name: np.concatenate([earlier[name], rows]) for name, rows in arrays.items()}
    _save(stored, start, arrays)


def _fill(stored: StoredSweep, job: Job, client: Any, report: OnProgress, reported: int) -> Costs:
    """Run the instances below `job.n` that the folder lacks. Those below `reported` have been counted."""
    size, n = stored.manifest["chunk"], job.n
    spans = [
        range(start + len(stored.chunk(start).get("status", ())), min(start + size, n)) for start in range(0, n, size)
    ]
    unfinished = {span.start // size: Gathering(span) for span in spans if span}
    report(n - reported - sum(map(len, spans)))
    unstarted: list[int] = []

    def sink(number: np.ndarray, outcome: Outcome) -> None:
        order = np.argsort(number)
        for mine in np.split(order, np.flatnonzero(np.diff(number[order] // size)) + 1) if len(order) else ():
            k = int(number[mine[0]] // size)
            unfinished[k].add(number[mine], jax.tree.map(lambda rows, mine=mine: rows[mine], outcome))
            if not unfinished[k].missing:
                _write(stored, k * size, unfinished.pop(k))
        unstarted.extend(number[undefined_starts(job.scenario, outcome.status, outcome.end_time)])
        report(len(number))

    costs = job.stream([span for span in spans if span], sink, client) if unfinished else Costs()
    warn_of_undefined_starts(unstarted)
    return costs


def _add_parameters(stored: StoredSweep, job: Job) -> None:
    """Give the drawn numbers to each chunk that lacks them. Drawing needs no run."""
    n = stored.manifest["instances"]
    sampler = Sampler(job.scenario, job.key, job.points, n)
    for start in range(0, n, stored.manifest["chunk"]):
        arrays = stored.chunk(start)
        if arrays and not any(name.startswith(_PARAMETER) for name in arrays):
            parameters = drawn_parameters(job.scenario, sampler, start + np.arange(len(arrays["status"])))
            _save(stored, start, arrays | _parameter_columns(parameters))


def save_runs(runs: dict[int, Run], sampler: Sampler, folder: Path, record: dict[str, Any]) -> None:
    """Write each run as `instance-K.nc`. A file that is there holds the same run of the same job, and stays."""
    from neurocoord_jax.analysis.datasets import to_dataset  # xarray is slow to import
    from neurocoord_jax.analysis.scenes import with_scene
    from neurocoord_jax.files.results import save_results

    for number, run in runs.items():
        if not (path := folder / f"instance-{number}.nc").exists():
            save_results(
                with_scene(to_dataset(run), sampler.instance(number)), path, record={**record, "index": number}
            )


def sweep_to(
    folder: str | Path,
    scenario: Scenario,
    controller: Controller,
    n: int,
    key: PRNGKeyArray,
    *,
    until: float | None = None,
    points: str = "random",
    keep_parameters: bool = False,
    keep_runs: Kept = 0,
    worst_by: str | None = None,
    chunk_size: int | None = None,
    batch_size: int | None = None,
    client: Any = None,
    overwrite: bool = False,
    progress: OnProgress | None = None,
) -> StoredSweep:
    """`sweep`, storing each chunk of runs as it ends. The same call resumes it, and a larger `n` extends it.

    Args:
        folder: Where the chunks go. Runs that are kept whole go to `runs/` within it.
        scenario, controller, n, key: As for `sweep`, like the other options.
        until: Stop before `n` once the success share's interval is this narrow, as `sweep_until` does.
        chunk_size: How many runs a file holds.
        overwrite: Replace whatever sweep the folder holds.

    Returns:
        The stored sweep, whose runs are read only when they are needed.

    >>> import jax, neurocoord_jax as nc
    >>> scenario = nc.load_scenario("kernel-consensus", {"duration": 1})
    >>> sweep_to("stored", scenario, nc.Consensus(), 8, jax.random.key(0)).summary()["instances"]
    8
    """
    check_size(n, in_memory=False)
    if chunk_size is not None and chunk_size < 1:
        raise InputError(f"chunk_size must be at least 1, got {chunk_size}")
    folder, report = Path(folder), progress or (lambda count: None)
    rule = None if until is None else StoppingRule(until, n)
    sizes = rule.sizes if rule else [n]
    kept: dict[str, Any] = {"keep_parameters": keep_parameters, "keep_runs": keep_runs, "worst_by": worst_by}
    job = Job(scenario, controller, key, batch_size=batch_size, points=points, n=sizes[-1], **kept)
    chunk, costs = chunk_size or job.chunk_size(job.n), Costs()
    if keep_parameters:
        check_parameters(scenario, min(chunk, job.n))
    folder.mkdir(parents=True, exist_ok=True)
    with folders.locked(folder):
        for done, size in zip([0, *sizes], sizes, strict=False):
            job = job if size == job.n else dataclasses.replace(job, n=size)
            _claim(folder, job, chunk, overwrite and not done, rule)
            stored = StoredSweep(folder, size)
            stored.costs = costs = add_costs(costs, _fill(stored, job, client, report, done))
            if rule and is_narrow(stored.parts()):
                break
        if stored.manifest.get("parameters"):
            _add_parameters(stored, job)
        stored.runs = job.kept_runs(stored.parts())
        if stored.runs:
            save_runs(stored.runs, job.sampler, folder / RUNS, stored.record)
        return stored
