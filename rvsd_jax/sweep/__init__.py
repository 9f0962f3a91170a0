"""Seeded trials over a grid: config, run, store, summarise and plot."""
