"""From a record of printed text to its verdict: which lines count, and what its noise is."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, replace

from repromatrix.compare.printed.compare import WARNING, TextError, TextRules, compare_printed
from repromatrix.compare.printed.noise import TextNoise, measure_noise
from repromatrix.compare.printed.pairing import Keys, in_order, racing_lines, shuffled_lines
from repromatrix.compare.printed.text import Text, read_text
from repromatrix.disk.files import digest
from repromatrix.model import STREAMS
from repromatrix.store.records import Header, Records

_DEPRECATION = re.compile("[Dd]eprecat")
_FIGURE = re.compile(r"(?<![\w.])\d+\.\d\d+(?!\.?\d)")
_NAN_RESULT = re.compile(
    r"(?i:loss|(?<![a-z])(?:acc(?:uracy)?|r?mse|mae|nll|elbo|ppl|perplexity))(?:[_/]\w{1,20})?"
    r"""['"]?(?:[ :=]{1,20}(?:tensor\()?-?nan|[:=] ?NaN)\b"""
)
_MOST_KEPT = 10_000
_verdicts: dict[str, TextError] = {}  # a run compares once to plan its controls, and then again


def compare_text(
    sides: tuple[Records, Records], header: Header, rules: TextRules, ignore: Sequence[str]
) -> TextError:
    """Compare the cell's and the reference's text of this name. One that is missing is empty."""
    key = header.name.removeprefix(header.root).removeprefix(":")
    printed = [_printed(side, header) for side in sides]
    if printed[0] == printed[1]:
        return TextError()
    if key and any(re.search(pattern, key) for pattern in ignore):
        return TextError(ignored=Counter(["what `ignore` matches"]))
    readers = [_Reader(side, header, () if key else ignore) for side in sides]
    name = digest([printed, [reader.inputs for reader in readers], astuple(rules), ignore], 32)
    if name not in _verdicts:
        if len(_verdicts) >= _MOST_KEPT:
            _verdicts.clear()
        keys = readers[0].racing_lines() | readers[1].racing_lines()
        if not rules.compares_words:
            keys = shuffled_lines(readers[0].text, readers[1].text) | keys
        noises = [reader.noise(keys) for reader in readers]
        if not rules.tolerates_wobble:
            noises = [replace(noise, wobble=0 * noise.wobble) for noise in noises]
        _verdicts[name] = compare_printed(noises[0], noises[1], rules)
        _verdicts[name].ignored.update(readers[0].dropped or readers[1].dropped)
    return _verdicts[name]


def logged_nan(records: Records, ignore: Sequence[str]) -> str | None:
    """Quote a line that gives NaN for a loss or a score. In a table, NaN may only mean `none`."""
    for label in STREAMS:
        series = records.series.get(label)
        if not (series and series.header().is_printed):
            continue
        printed = series.text(0)
        if "nan" in printed.lower() and _NAN_RESULT.search(printed):
            text = _Reader(records, series.header(), ignore).read(printed)
            for line in range(len(text.lines)):
                if found := _NAN_RESULT.search(shown := text.shown(line)):
                    return shown[max(found.end() - 160, 0) : found.end() + 60].strip()
    return None


class _Reader:
    """Reads one text of a cell, and the same text of its control runs."""

    def __init__(self, records: Records, header: Header, ignore: Sequence[str]) -> None:
        self._header, self._ignore = header, [re.compile(pattern) for pattern in ignore]
        self._controls = records.controls
        self._printed = _printed(records, header)
        self._first = _printed(records.controls.first or records, header)
        self._fast = [(speed, _printed(run, header)) for speed, run in records.controls.fast]
        self._plain = [_printed(run, header) for run in records.controls.plain]
        self._texts: dict[str, Text] = {}
        self.inputs = [self._first != self._printed and self._first, self._fast, self._plain]
        self.inputs += [header.dtype, header.name]
        self.dropped: Counter[str] = Counter()

    def read(self, printed: str) -> Text:
        if printed not in self._texts:
            text = read_text(printed)
            if self._ignore or self._header.is_numbers_only:
                dropped = self.dropped if printed == self._printed else Counter()
                text = text.keeping(
                    [n for n in range(len(text.lines)) if self._counts(text, n, dropped)]
                )
            self._texts[printed] = text
        return self._texts[printed]

    def _counts(self, text: Text, line: int, dropped: Counter[str]) -> bool:
        if any(pattern.search(text.shown(line)) for pattern in self._ignore):
            dropped["what `ignore` matches"] += 1
            return False
        if not self._header.is_numbers_only:
            return True
        if not text.may_have_a_result(line):
            return False
        # Some scripts log their results as warnings, since that level is shown by default.
        shown = text.lines[line]
        has_figure = any(
            _FIGURE.match(text.slots[slot].lstrip("-")) for slot in text.slots_of(line)
        )
        if _DEPRECATION.search(shown) or (WARNING.search(shown) and not has_figure):
            dropped["warnings"] += 1
            return False
        return True

    @property
    def text(self) -> Text:
        return self.read(self._printed)

    def racing_lines(self) -> Keys:
        keys: Keys = {}
        for printed in sorted(self._others()):
            keys |= racing_lines(self.read(self._first), self.read(printed))
        return keys

    def noise(self, keys: Keys) -> TextNoise:
        def ordered(printed: str) -> Text:
            return in_order(self.read(printed), keys)

        if not self._others():
            return TextNoise.none(ordered(self._printed))
        known, key = self._controls.known_noise, (self._header.label, *sorted(keys.items()))
        if key not in known:
            fast = [(speed, ordered(printed)) for speed, printed in self._fast]
            known[key] = measure_noise(ordered(self._first), fast, list(map(ordered, self._plain)))
        noise: TextNoise = known[key]
        return noise if self._printed == self._first else noise.carried_to(ordered(self._printed))

    def _others(self) -> set[str]:
        return {*self._plain, *(printed for _, printed in self._fast)} - {self._first}


def _printed(records: Records, header: Header) -> str:
    series = records.series.get(header.label)
    return series.text(0) if series and series.header().is_printed else ""
