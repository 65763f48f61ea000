"""Makes docs/performance.md and its plots from `page.md.jinja` and the result files in docs/results/."""
