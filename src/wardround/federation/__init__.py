"""The federation protocol and its privacy policy, independent of how messages are transported.

A transport moves `TensorFile`s between a `site.LocalSite` at each site and an `aggregator.RoundAggregator` at the
coordinator, first in a `phases.TrainingPhase` and then in a `phases.EvaluationPhase`.
"""
