"""`tq-eval bench`. It downloads nothing, and needs none of the extras."""
