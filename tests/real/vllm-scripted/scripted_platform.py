"""A vLLM platform plugin for a device that computes nothing (see scripted_executor)."""

import torch
from vllm.platforms.interface import Platform, PlatformEnum


def register():
    return "scripted_platform.ScriptedPlatform"


class ScriptedPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_device_name(cls, device_id=0):
        return "scripted"

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def inference_mode(cls):
        return torch.no_grad()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.parallel_config.distributed_executor_backend = "scripted_executor.ScriptedExecutor"
