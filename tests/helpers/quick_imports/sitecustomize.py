"""A fifth of the time that importing torch takes goes to collecting garbage, in each of hundreds of processes."""

import gc

gc.set_threshold(500_000)
