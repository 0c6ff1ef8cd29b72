"""Speed, as ratios within one run. Start each script from the checkout's root: `python -m benchmarks.NAME`."""
