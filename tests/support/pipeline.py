"""A 1F1B pipeline with replicas, scheduled in plain Python and written as Kineto traces, with no code of ours."""

import json

TRANSFER_US = 50
_PARTS = ("qkv_gemm", "attention_fwd", "output_gemm", "up_gemm", "activation", "down_gemm")


def order_of(stage, stages, microbatches):
    ahead = min(stages - stage - 1, microbatches)
    order = [("forward", number) for number in range(ahead)]
    for number in range(microbatches):
        order += [("forward", number + ahead)] * (number + ahead < microbatches) + [("backward", number)]
    return order


def write_pipeline(folder, cost_us, *, stages=4, replicas=2, microbatches=8, steps=4, clock_us=0, kernels=_PARTS):
    """`cost_us(rank, step, microbatch)` is a forward pass, and backward takes twice that. Returns the mean step, in ns.

    A rank posts each receive when it is ready for it. A send waits for that on a stream of its own.
    """
    world = stages * replicas
    events, now = [[] for _ in range(world)], [0.0] * world

    def add(rank, name, start, end, stream=7, **arguments):
        offset = 1e6 + clock_us * rank
        correlation = len(events[rank]) + 1
        launch = {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "tid": 1, "dur": 0.001}
        kernel = {"cat": "kernel", "name": name, "tid": stream, "ts": offset + start, "dur": end - start}
        arguments |= {"correlation": correlation, "stream": stream, "device": 0}
        launch["ts"] = offset + opened[rank] + 0.2 + correlation / 500
        events[rank] += [launch | {"args": {"correlation": correlation}}, kernel | {"args": arguments}]

    def call(rank, op, members, start, end, stream, **arguments):
        name = "ncclDevKernel_AllReduce" if op == "allreduce" else "ncclDevKernel_SendRecv"
        group = {"Process Group Name": "-".join(map(str, members[:2])), "Process Group Ranks": str(members)}
        add(rank, name, start, end, stream, **{"Collective name": op}, **group, **arguments)

    for step in range(steps):
        opened, sent, plans = list(now), {}, [[] for _ in range(world)]
        now = [time + 100 for time in now]
        todo = [order_of(rank // replicas, stages, microbatches) for rank in range(world)]
        while any(todo):
            for rank in range(world):
                while todo[rank]:
                    way, number = todo[rank][0]
                    stride = replicas if way == "forward" else -replicas
                    source = rank - stride
                    if 0 <= source < world:
                        if (source, way, number) not in sent:
                            break
                        message = sent[source, way, number]
                        message["end"] = max(message["start"], now[rank]) + TRANSFER_US
                        plans[rank].append({"op": "recv", "peer": source, "start": now[rank], "end": message["end"]})
                        now[rank] = message["end"]
                    length = cost_us(rank, step, number) * (1 if way == "forward" else 2) / len(kernels)
                    for kernel in kernels:
                        plans[rank].append({"name": f"{kernel}_{way}", "start": now[rank], "end": now[rank] + length})
                        now[rank] += length
                    if 0 <= rank + stride < world:
                        sent[rank, way, number] = {"op": "send", "peer": rank + stride, "start": now[rank]}
                        plans[rank].append(sent[rank, way, number])
                    todo[rank].pop(0)
        end = max(now) + TRANSFER_US
        for rank, plan in enumerate(plans):
            pipeline = list(range(rank % replicas, world, replicas))
            for place, item in enumerate(plan):
                if "name" in item:
                    add(rank, item["name"], item["start"], item["end"])
                else:
                    peer = {"Dst Rank" if item["op"] == "send" else "Src Rank": pipeline.index(item["peer"])}
                    stream = 100 + place if item["op"] == "send" else 20
                    call(rank, item["op"], pipeline, item["start"], item["end"], stream, **peer)
            call(rank, "allreduce", list(range(world))[::-1], now[rank], end, 21)
            mark = {"cat": "user_annotation", "name": f"ProfilerStep#{step}", "tid": 1, "args": {}}
            events[rank].append(mark | {"ts": 1e6 + clock_us * rank + opened[rank], "dur": end - opened[rank]})
        now = [end] * world

    folder.mkdir(parents=True)
    for rank, listed in enumerate(events):
        listed = [{"ph": "X", "pid": 0 if event["cat"] == "kernel" else 1, **event} for event in listed]
        trace = {"distributedInfo": {"backend": "nccl", "rank": rank, "world_size": world}, "traceEvents": listed}
        (folder / f"rank{rank}.json").write_text(json.dumps(trace))
    return now[0] / steps * 1000
