"""The ways in: each module assembles one kind of job from the packages below."""
