"""Model parallelism: layers split over a tensor group, and samples over a sequence group."""
