/* The calls of Arm's Ethos-U driver that an inference needs, answered by Lowtide's model of the NPU. */

#ifndef ETHOSU_DRIVER_H
#define ETHOSU_DRIVER_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct ethosu_driver;

/* Waits until the one driver is free. Returns NULL if the simulator's process cannot be started.
 * The variable LOWTIDE_PYTHON names the interpreter that has Lowtide; the default is python3. */
struct ethosu_driver *ethosu_reserve_driver(void);

void ethosu_release_driver(struct ethosu_driver *driver);

/* Runs the commands on the regions, of which the first is read-only.
 * Returns 0, or else -1 with the reason on standard error. */
int ethosu_invoke_v3(struct ethosu_driver *driver, const void *commands, int command_bytes, uint64_t *const regions,
                     const size_t *region_bytes, int region_count, void *unused);

#ifdef __cplusplus
}
#endif

#endif
