"""Saying which of the settings that move numbers differ between two cells that diverge."""

from repromatrix.model import Divergence, Observed, Setting

_TF32_SWITCHES = {
    "cudnn_tf32": "torch.backends.cudnn.allow_tf32 = False",
    "matmul_tf32": "torch.backends.cuda.matmul.allow_tf32 = False",
}
_FIRST_WITH_TF32 = 80  # sm_80, the A100
_MOST_FROM_TF32 = 1e-2


def uses_tf32(seen: Observed) -> set[str]:
    """Name the TF32 switches that are on, and on hardware where they do something."""
    if (seen.capability or 0) < _FIRST_WITH_TF32:
        return set()
    return {name for name in _TF32_SWITCHES if seen.settings.get(name)}


def _in_effect(seen: Observed) -> dict[str, Setting]:
    """A CPU cell has cuDNN's switches too, and TF32 allowed, but neither touches it."""
    kept = {n: v for n, v in seen.settings.items() if seen.gpu or not n.startswith("cudnn")}
    return kept | {
        name: name in uses_tf32(seen) for name in _TF32_SWITCHES if name in seen.settings
    }


def with_settings(
    found: Divergence, ours: Observed, theirs: Observed, is_tf32: bool | None = None
) -> Divergence:
    """`is_tf32` says whether the traces put it down to TF32, and is None without traces."""
    if not found.differs:
        return found
    mine, others = _in_effect(ours), _in_effect(theirs)
    differing = {n: (others[n], mine[n]) for n in mine if n in others and mine[n] != others[n]}
    if not differing:
        return found
    listed = ", ".join(f"{name} {old} → {new}" for name, (old, new) in differing.items())
    parts = [found.detail, f"settings that differ from the reference's: {listed}"]
    if switches := " and ".join(text for n, text in _TF32_SWITCHES.items() if n in differing):
        if is_tf32:
            parts.insert(0, "this is TF32's rounding on the GPU, and no other error jumps")
            parts.append(f"turn TF32 off with {switches}")
        elif is_tf32 is None and (found.rel_l2 or 1) < _MOST_FROM_TF32:
            parts.append(f"TF32 alone can move numbers this far; turn it off with {switches}")
    return found.model_copy(
        update={"detail": "; ".join(filter(None, parts)), "settings": differing}
    )
