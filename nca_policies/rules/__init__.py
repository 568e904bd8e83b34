"""Update rules: agents for the grid envs that can also be trained by backpropagation through the same physics."""
