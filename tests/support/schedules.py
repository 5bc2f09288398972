"""Schedules that are legal, whatever they cost."""

from support.kernels import run_image

from lowtide.kernels.generate import emit_schedule
from lowtide.kernels.plan.groups import plan_stages
from lowtide.kernels.schedule.chains import chain_step, channel_slices, longest_chains
from lowtide.kernels.schedule.scratch import Schedule
from lowtide.kernels.schedule.steps import plain_step
from lowtide.kernels.schedule.verify import verify_schedule
from lowtide.runtime.cpu.image import Image

THREADS = 3


def whole_step(stage):
    return plain_step(stage, dict.fromkeys(stage.axes, 1))


def random_steps(stages, random):
    """Whatever they cost."""
    chains, steps, end = list(longest_chains(stages)), [], len(stages)
    while end:
        stage, links = stages[end - 1], chains[end - 1]
        if links and random.random() < 0.8:
            links = links[: random.choice([len(links), random.randint(1, len(links))])]
            slices = channel_slices(links, random.randint(2, 3)) if random.random() < 0.5 else None
            steps.append(chain_step(links, random.randint(1, 5), slices))
        else:
            steps.append(plain_step(stage, {name: random.randint(1, 3) for name in stage.axes}))
        random.shuffle(steps[-1].tasks)
        end -= len(steps[-1].stages)
    return steps[::-1]


def assert_same_bits_as_whole_steps(graph, inputs, processor, random):
    """Memory starts as NaNs and ends at guard pages, so this also holds the kernels to what their stages declare."""
    stages, results = plan_stages(graph, processor), []
    for steps in (list(map(whole_step, stages)), random_steps(stages, random)):
        schedule = Schedule.of(steps, THREADS)
        verify_schedule(schedule)
        outputs = run_image(Image.link(graph, emit_schedule(graph, schedule, processor), processor), inputs)
        results.append([output.tobytes() for output in outputs])
    assert results[0] == results[1]
