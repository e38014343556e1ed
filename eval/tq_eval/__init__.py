"""The `tq-eval` command. Only `tq_eval.baselines` is a public Python API."""
