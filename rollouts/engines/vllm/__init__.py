"""Samples from vLLM servers, over HTTP. `launch.py` is the way in; this process never imports vllm."""
