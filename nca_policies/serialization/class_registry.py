"""The only classes that an agent file can name, and their modules. Any other comes from the caller of `load`."""

RULES = {
    "GrowingRule": "nca_policies.rules.growing",
    "CellRule": "nca_policies.rules.cell",
    "BraiNCARule": "nca_policies.rules.brainca",
    "PatternRule": "nca_policies.rules.brainca",
}
# Each of SB3's off-policy algorithms has its own `CnnPolicy`, so a key is not always the class's name.
POLICIES = {
    "BraiNCAPolicy": "nca_policies.brainca.policy:BraiNCAPolicy",
    "RecurrentBraiNCAPolicy": "nca_policies.brainca.recurrent:RecurrentBraiNCAPolicy",
    "BraiNCASACPolicy": "nca_policies.brainca.off_policy:BraiNCASACPolicy",
    "BraiNCATD3Policy": "nca_policies.brainca.off_policy:BraiNCATD3Policy",
    "BraiNCADQNPolicy": "nca_policies.brainca.off_policy:BraiNCADQNPolicy",
    "BraiNCATQCPolicy": "nca_policies.brainca.contrib:BraiNCATQCPolicy",
    "BraiNCACrossQPolicy": "nca_policies.brainca.contrib:BraiNCACrossQPolicy",
    "StewardPolicy": "nca_policies.sb3.zone_policy:StewardPolicy",
    "SurgeonPolicy": "nca_policies.sb3.zone_policy:SurgeonPolicy",
    "ActorCriticPolicy": "stable_baselines3.common.policies:ActorCriticPolicy",
    "ActorCriticCnnPolicy": "stable_baselines3.common.policies:ActorCriticCnnPolicy",
    "MultiInputActorCriticPolicy": "stable_baselines3.common.policies:MultiInputActorCriticPolicy",
    "DQNPolicy": "stable_baselines3.dqn.policies:DQNPolicy",
    "DQNCnnPolicy": "stable_baselines3.dqn.policies:CnnPolicy",
    "DQNMultiInputPolicy": "stable_baselines3.dqn.policies:MultiInputPolicy",
    "SACPolicy": "stable_baselines3.sac.policies:SACPolicy",
    "SACCnnPolicy": "stable_baselines3.sac.policies:CnnPolicy",
    "SACMultiInputPolicy": "stable_baselines3.sac.policies:MultiInputPolicy",
    "TD3Policy": "stable_baselines3.td3.policies:TD3Policy",
    "TD3CnnPolicy": "stable_baselines3.td3.policies:CnnPolicy",
    "TD3MultiInputPolicy": "stable_baselines3.td3.policies:MultiInputPolicy",
}
CUSTOM_RULE = "own rule"
CUSTOM_POLICY = "own policy"
