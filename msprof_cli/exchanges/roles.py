"""What each group is for: as the job named it, or where its calls leave no doubt."""

import re
from collections.abc import Mapping

import numpy as np

from msprof_cli.arrays import Floats, Mask
from msprof_cli.exchanges.job import Group, Job

ACROSS_STAGES = ("pipeline", "model", "embedding")
# Megatron's and MindSpeed's names, and those of a DeviceMesh. The first that fits decides.
_NAMES = {
    "data": r"(expert_|exp_|intra_|inter_)?(dp|data_parallel|ddp|fsdp|hsdp)(_\w+)?|dp_modulo_exp\w*",
    "expert": r"ep|exp|expert_model_parallel|expert_parallel",
    "tensor": r"(expert_)?(tp|tensor_model_parallel|tensor_parallel)",
    "pipeline": r"pp|pipeline_model_parallel|pipeline_parallel",
    "embedding": r"(pos(ition)?_)?(embd|embedding)",
    "context": r"cp|context_parallel",
    "model": r"mp|model_parallel",
}
_EXPERTS = re.compile("expert|moe", re.IGNORECASE)
# Tensor parallelism reduces twice in every layer, where data parallelism reduces a few large buckets.
_FAR_MORE_CALLS = 2


def recorded_name(job: Job, group: Group) -> str | None:
    names = (job.dumps[rank].roles.get(group.name) for rank in group.members.tolist() if rank in job.dumps)
    return next(filter(None, names), None)


def role_named(name: str) -> str | None:
    name = name.lower().removeprefix("mesh_").removesuffix("_gloo").removesuffix("_group")
    return next((role for role, pattern in _NAMES.items() if re.fullmatch(pattern, name)), None)


def group_roles(job: Job, stages: Mapping[int, int]) -> list[str | None]:
    is_grouped = job["group"] >= 0
    calls = np.bincount(job["group"][is_grouped], minlength=len(job.groups))

    def share(chosen: Mask) -> Floats:
        return np.asarray(np.bincount(job["group"][is_grouped & chosen], minlength=len(job.groups)) / calls.clip(1))

    messages, reduces = share(job["p2p"]), share(job.is_op("all_reduce"))
    routes = share(job.is_op("all_to_all") & job.names("module").where(_EXPERTS.search))
    roles = [role_named(recorded_name(job, group) or "") for group in job.groups]
    within_a_stage = []
    for number, group in enumerate(job.groups):
        if roles[number] or not calls[number] or len(group.members) < 2:
            continue
        spanned = sorted(stages[rank] for rank in group.members.tolist() if rank in stages)
        if messages[number] == 1 and len(set(spanned)) == len(group.members):
            roles[number] = "pipeline"
        elif reduces[number] == 1 and spanned == [0, max(stages.values(), default=0)] and spanned[1] > 1:
            roles[number] = "embedding"
        elif routes[number] > 1 / 2:
            roles[number] = "expert"
        elif len(set(spanned)) <= 1 and len(group.members) < job.world_size and not messages[number]:
            within_a_stage.append(number)

    # In a grid of two groups a rank, the neighbours that reduce again and again share tensors, and the others data.
    groups_of: dict[int, list[int]] = {}
    for number in within_a_stage:
        for rank in job.groups[number].members.tolist():
            groups_of.setdefault(rank, []).append(number)
    calls_a_member = calls / [max(len(group.members), 1) for group in job.groups]
    for pair in {tuple(numbers) for numbers in groups_of.values() if len(numbers) == 2}:
        seldom, often = sorted(pair, key=calls_a_member.__getitem__)
        are_neighbours = bool((np.diff(np.sort(job.groups[often].members)) == 1).all())
        if (
            are_neighbours
            and reduces[often] > 1 / 2
            and calls_a_member[often] > _FAR_MORE_CALLS * calls_a_member[seldom]
        ):
            roles[often], roles[seldom] = "tensor", "data"
    return roles
