"""A causal decoder's attention, recognized by what its nodes compute on trial inputs."""
