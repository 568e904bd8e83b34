"""The self-replicating substrate (Jain, Reimers and Nichele, 2026): every cell owns a network."""
