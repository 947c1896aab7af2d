"""kvferry in SGLang. `plugin` is the entry point, and `transfer` the back end for prefill and decode."""
