"""`--backend`, for the builds of source packages, which any resolution or install may start."""

name = "auto"
