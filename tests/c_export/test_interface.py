"""Dynamic shapes, state, methods and threads in exported C."""

import subprocess

import numpy as np
import pytest
import torch
from support.c_programs import link, link_and_run
from support.oracle import assert_results_match
from support.shared_memory import Memory, Read, Write
from torch import nn
from torch.export import Dim

import lowtide

ARM = "aarch64-linux-gnu"
PRELUDE = r"""
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "net.h"

static void *dirty(size_t size) { return memset(aligned_alloc(64, (size + 63) / 64 * 64), 0xff, size); }
static void *next(size_t size) {
    void *data = malloc(size + 1);
    if (fread(data, 1, size, stdin) != size) exit(0);
    return data;
}
"""
# Each call has a shape and then an image. It answers with the status and the result's shape, and then the result.
DYNAMIC = r"""
static const void *image; static const int64_t *shape; static void *result, *workspace;
static void *take_part(void *index) {
#if NET_THREADS > 1
    net_run_thread(&image, &shape, &result, workspace, (int)(intptr_t)index);
#else
    net_run(&image, &shape, &result, workspace);
#endif
    return index;
}
int main(void) {
    for (;;) {
        int64_t answer[1 + NET_OUTPUT0_RANK] = {0}, *size = answer + 1;
        shape = next(8 * NET_INPUT0_RANK);
        image = next(4 * shape[0] * shape[1] * shape[2] * shape[3]);
        int64_t bytes = net_measure(&shape, &size);
        if (bytes > NET_WORKSPACE_BYTES) return 3;
        size_t room = bytes < 0 ? NET_WORKSPACE_BYTES : bytes, length = 4 * size[0] * size[1] * size[2] * size[3];
        workspace = dirty(room + 64), result = dirty(length + 1);
        net_reset(workspace);
        for (int repeat = 0; repeat < 3; repeat++) {
            pthread_t threads[NET_THREADS];
            for (intptr_t i = 0; i < NET_THREADS; i++) pthread_create(threads + i, NULL, take_part, (void *)i);
            for (int i = 0; i < NET_THREADS; i++) pthread_join(threads[i], NULL);
        }
        if (((char *)workspace)[room] != (char)0xff || ((char *)result)[length] != (char)0xff) return 4;
        answer[0] = NET_STATUS(workspace);
        fwrite(answer, 1, sizeof answer, stdout);
        fwrite(result, 1, length, stdout);
    }
}
"""


@pytest.fixture(scope="module")
def image_model():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 24, 3, 2, 1), nn.ReLU(), nn.Conv2d(24, 24, 3, 1, 1, groups=24), nn.Conv2d(24, 32, 3, 1, 1)]
    model = nn.Sequential(*layers, nn.MaxPool2d(3, 2, 1), nn.Upsample(scale_factor=2, mode="bilinear")).eval()
    sizes = {0: Dim("n", min=1, max=3), 2: Dim("h", min=8, max=90), 3: Dim("w", min=8, max=70)}
    return model, lowtide.compile(model, (torch.randn(2, 3, 32, 40),), dynamic_shapes=(sizes,))


@pytest.mark.parametrize(("triple", "threads"), [(None, 1), (None, 7), (ARM, 2), ("armv7-linux-gnueabihf", 3)])
def test_one_object_takes_every_shape(image_model, triple, threads, tmp_path):
    model, program = image_model
    lowtide.export_c(program, "net", tmp_path, triple, threads=threads)
    shapes = [(1, 3, 8, 8), (3, 3, 90, 70), (4, 3, 8, 8), (2, 3, 37, 21), (1, 4, 9, 9), (1, 3, 7, 30)]
    images = [torch.randn(shape) for shape in shapes]
    calls = b"".join(np.array(x.shape, np.int64).tobytes() + x.numpy().tobytes() for x in images)
    answers = subprocess.check_output(link(tmp_path, PRELUDE + DYNAMIC, triple), input=calls, cwd=tmp_path)
    unusable = int((tmp_path / "net.h").read_text().split("NET_UNUSABLE_SIZES")[1].split()[0])
    for x, is_usable in zip(images, (True, True, False, True, False, False), strict=True):
        (status, *shape), answers = np.frombuffer(answers[:40], np.int64), answers[40:]
        assert status == (0 if is_usable else unusable)
        if is_usable:
            result = np.frombuffer(answers, np.float32, np.prod(shape)).reshape(shape)
            assert_results_match([result], [model(x).detach().numpy()], 1e-4)
            answers = answers[result.nbytes :]
    assert not answers


def test_one_thread_can_run_an_object_for_several(tmp_path):
    model, x = nn.Conv2d(8, 32, 3).eval(), torch.randn(1, 8, 40, 40)
    program = lowtide.compile(model, (x,))
    lowtide.export_c(program, "net", tmp_path, threads=4)
    assert_results_match(link_and_run(tmp_path, [x.numpy()], list(program.outputs.values())), [program(x)], 1e-4)


METHODS = r"""
int main(void) {
    void *workspace = dirty(NET_WORKSPACE_BYTES), *rows = malloc(NET_READ_OUTPUT0_BYTES);
    float gain;
    void *gains[] = {&gain};
    for (int round = 0; round < 2; round++) {
        net_reset(workspace);
        for (int call = 0; call < 2; call++) {
            const void *x = next(NET_WRITE_INPUT0_BYTES), *inputs[] = {x, next(NET_WRITE_INPUT1_BYTES)};
            net_write_run(inputs, gains, workspace);
            net_read_run(NULL, &rows, workspace);
            fwrite(rows, 1, NET_READ_OUTPUT0_BYTES, stdout);
        }
    }
    return strcmp(NET_WRITE_INPUT1_NAME, "at") || NET_READ_INPUTS || gain != 4;
}
"""


def test_methods_share_state_until_a_reset(tmp_path):
    memory, calls = Memory(), [(torch.randn(1, 4), torch.tensor([at])) for at in (3, 0, 1, 1)]
    methods = {"write": torch.export.export(Write(memory), calls[0]), "read": torch.export.export(Read(memory), ())}
    program = lowtide.compile(methods)
    lowtide.export_c(program, "net", tmp_path)
    data = b"".join(tensor.numpy().tobytes() for call in calls for tensor in call)
    results = np.frombuffer(
        subprocess.check_output(link(tmp_path, PRELUDE + METHODS), input=data, cwd=tmp_path), np.float32
    )
    for number, (call, result) in enumerate(zip(calls, results.reshape(4, 5, 4), strict=True)):
        if number % 2 == 0:
            memory.rows.zero_(), memory.gain.fill_(2)
        with torch.no_grad():
            Write(memory)(*call)
            assert_results_match([result], [Read(memory)().numpy()])
