"""What the last run observed in a file, on the lines where that code stands now."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from pathlib import Path

from ..observations import cache
from ..observations.records import Finding, Observations, Sighting, fingerprints_of


@dataclass
class Observed:
    """By row, counted from 0."""

    sightings: dict[int, Sighting] = field(default_factory=dict)
    findings: dict[int, Finding] = field(default_factory=dict)


class LastRun:
    """`lines_of` gives a file's present lines, from the editor or else the disk."""

    def __init__(self, lines_of: Callable[[str], Sequence[str]], log: Callable[[str], None]) -> None:
        self._lines_of = lines_of
        self._log = log
        self._stamps: dict[Path, tuple[int, int, int]] = {}
        self._processes: dict[Path, Observations] = {}
        self._folder_fault = ""

    def refresh(self) -> bool:
        """Reads the files that have changed, and tells whether any had."""
        stamps = self._read_stamps()
        if stamps == self._stamps:
            return False
        unchanged = {path for path, stamp in stamps.items() if self._stamps.get(path) == stamp}
        self._processes = {path: process for path, process in self._processes.items() if path in unchanged}
        self._stamps = stamps
        for path in stamps.keys() - unchanged:
            try:
                self._processes[path] = cache.read(path)
            except (OSError, ValueError) as error:
                self._log(f"Ignoring the observations file {path}: {error}")
        return True

    def _read_stamps(self) -> dict[Path, tuple[int, int, int]]:
        try:
            files = cache.listing(cache.folder())
        except OSError as error:
            if self._folder_fault != str(error):
                self._folder_fault = str(error)
                self._log(f"Cannot read the folder of observations: {error}")
            return {}
        return {path: (s.st_ino, s.st_mtime_ns, s.st_size) for path, s in files.items() if path.suffix == ".json"}

    def of(self, path: str, lines: Sequence[str]) -> Observed:
        processes = [process for process in self._processes.values() if path in process.sources]
        began = max((process.started for process in processes), default=0.0)
        observed = Observed()
        # Ranks start at slightly different times, so the last run is whatever wrote since the last start.
        for process in sorted(processes, key=lambda process: (process.rank, process.written)):
            if process.written < began:
                continue
            record = process.sources[path]
            rows = _rows_now(record.fingerprints, lines)
            for line in record.sightings.keys() & rows.keys():
                observed.sightings.setdefault(rows[line], record.sightings[line])
            for line in record.findings.keys() & rows.keys():
                if rows[line] not in observed.findings or not observed.findings[rows[line]].did_harm:
                    observed.findings[rows[line]] = self._with_present_link(record.findings[line], process)
        return observed

    def _with_present_link(self, finding: Finding, process: Observations) -> Finding:
        record = process.sources.get(finding.at_file or "")
        rows = _rows_now(record.fingerprints, self._lines_of(finding.at_file or "")) if record else {}
        row = rows.get(finding.at_line or 0)
        return replace(finding, at_line=None if row is None else row + 1)


def _rows_now(fingerprints: list[int], lines: Sequence[str]) -> dict[int, int]:
    """For each line of the run that is unchanged, its present row."""
    blocks = SequenceMatcher(None, fingerprints, fingerprints_of(lines)).get_matching_blocks()
    return {then + index + 1: now + index for then, now, size in blocks for index in range(size)}
