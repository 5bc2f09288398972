/* Stands in for Arm's Ethos-U driver, since QEMU has no NPU. It sends each call to Lowtide's simulator on the host,
 * through the files NPU_CALLS and NPU_REPLIES, and refuses what Arm's driver would refuse. */
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "ethosu_driver.h"

#define COMMAND_STREAM 2 /* a record of the payload, after which come the commands */
#define CONFIGURATION 1  /* one that has two more words */
#define CACHE_LINE 32

struct ethosu_driver {
    bool is_reserved;
    int calls, replies;
};
static struct ethosu_driver the_driver;

struct ethosu_driver *ethosu_reserve_driver(void) {
    if (!the_driver.calls) {
        the_driver.calls = open(NPU_CALLS, O_WRONLY | O_TRUNC);
        the_driver.replies = open(NPU_REPLIES, O_RDONLY);
    }
    if (the_driver.is_reserved) return NULL; /* Arm's would wait for ever */
    the_driver.is_reserved = true;
    return &the_driver;
}

void ethosu_release_driver(struct ethosu_driver *driver) {
    if (driver) driver->is_reserved = false;
}

static bool transfer(int file, bool sends, const void *data, size_t size) {
    for (char *next = (char *)data; size;) {
        int done = sends ? write(file, next, size) : read(file, next, size);
        if (done <= 0) return false;
        next += done, size -= done;
    }
    return true;
}

static bool send_number(int file, uint64_t number) { return transfer(file, true, &number, sizeof number); }

static bool send_block(int file, const void *data, size_t size) {
    return send_number(file, size) && transfer(file, true, data, size);
}

static bool is_acceptable(const uint32_t *payload, int bytes, const uint64_t *regions, int count) {
    if (bytes < 4 || bytes % 4 || memcmp(payload, "COP1", 4) || count < 3) return false;
    const uint32_t *record = payload + 1;
    while (record < payload + bytes / 4 && (uint8_t)*record != COMMAND_STREAM)
        record += (uint8_t)*record == CONFIGURATION ? 3 : 1;
    bool is_aligned = (uintptr_t)(record + 1) % 16 == 0;
    for (int index = 0; index < count; index++) is_aligned &= regions[index] % CACHE_LINE == 0;
    return is_aligned;
}

int ethosu_invoke_v3(struct ethosu_driver *driver, const void *commands, int command_bytes, uint64_t *const regions,
                     const size_t *region_bytes, int region_count, void *unused) {
    if (!driver || !is_acceptable(commands, command_bytes, regions, region_count)) {
        puts("the NPU needs a driver, commands at a multiple of 16 bytes, and regions on whole cache lines");
        return -1;
    }
    uint64_t status = 0;
    bool is_up = send_number(driver->calls, region_count) && send_block(driver->calls, commands, command_bytes);
    for (int index = 0; is_up && index < region_count; index++)
        is_up = send_block(driver->calls, (void *)(uintptr_t)regions[index], region_bytes[index]);
    is_up = is_up && transfer(driver->replies, false, &status, sizeof status);
    for (int index = 1; is_up && !status && index < region_count; index++)
        is_up = transfer(driver->replies, false, (void *)(uintptr_t)regions[index], region_bytes[index]);
    return is_up && !status ? 0 : -1;
}
