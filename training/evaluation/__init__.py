"""Agent evaluation. A result is JSON data, from which tables and reports are rendered."""

# The first evaluation seed. No recipe trains on seeds at or above it.
EVALUATION_SEED = 1_000_000
# The first seed of hyperparameter tuning.
TUNING_SEED = 500_000
EPISODES = 100
EPISODES_PER_FAMILY = 32
STABILITY_STEPS = 5000
# The number of steps after damage at which the objective judges whether an episode has failed.
FAILURE_STEPS = 500
# An episode is overgrown if its stray cell count then exceeds this fraction of the target's cell count.
OVERGROWTH_THRESHOLD = 0.05
# An outside agent also plays this many episodes, which are longer by this factor. One of them is 5% of the total.
LONG_EPISODES = 20
LONG_EPISODE_FACTOR = 10
LESION_FRACTIONS = (0.1, 0.25, 0.5, 0.75, 0.9)
