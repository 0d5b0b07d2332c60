"""A differential sweep: gaussjax in float32, as users run it, against textbook float64.

`calls` lists what is tested, as `terms` whose `operands` take their numbers from `regimes`.
`programs` draws one compilation from a seed, and `execution` runs it. `oracle` mirrors the
library on `jet`s, and `judge` holds the rule by which the two must agree.
"""
