"""Internal. The controller. `state`, `decide`, `autoscaling` and `views` do no I/O."""
