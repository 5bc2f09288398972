/* Hands each call to a Python process, whose source, __main__.py, describes the messages. For Linux. */

#define _GNU_SOURCE

#include "ethosu_driver.h"

#include <errno.h>
#include <pthread.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

struct ethosu_driver {
  pthread_mutex_t lock;
  pid_t process; /* 0 while there is none */
  int channel;
};

static struct ethosu_driver the_driver = {PTHREAD_MUTEX_INITIALIZER, 0, -1};

static bool start(struct ethosu_driver *driver) {
  const char *python = getenv("LOWTIDE_PYTHON") ? getenv("LOWTIDE_PYTHON") : "python3";
  const char *arguments[] = {python, "-P", "-m", "lowtide.runtime.arm.driver", NULL};
  int ends[2];
  int error = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) ? errno : 0;
  if (!error) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    error = posix_spawnp(&driver->process, python, &actions, NULL, (char *const *)arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    driver->channel = ends[0];
    if (error) close(ends[0]);
  }
  if (error) {
    driver->process = 0;
    fprintf(stderr, "lowtide: cannot start %s: %s; set LOWTIDE_PYTHON\n", python, strerror(error));
  }
  return !error;
}

static int give_up(struct ethosu_driver *driver) {
  fprintf(stderr, "lowtide: lost the simulator's process; does LOWTIDE_PYTHON have Lowtide?\n");
  close(driver->channel);
  waitpid(driver->process, NULL, 0);
  driver->process = 0;
  return -1;
}

static bool transfer(int channel, bool sends, const void *data, size_t size) {
  for (char *next = (char *)data; size;) {
    ssize_t done = sends ? send(channel, next, size, MSG_NOSIGNAL) : recv(channel, next, size, 0);
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) return false;
    next += done;
    size -= (size_t)done;
  }
  return true;
}

static bool send_number(int channel, uint64_t number) { return transfer(channel, true, &number, sizeof number); }

static bool send_block(int channel, const void *data, size_t size) {
  return send_number(channel, size) && transfer(channel, true, data, size);
}

struct ethosu_driver *ethosu_reserve_driver(void) {
  pthread_mutex_lock(&the_driver.lock);
  if (the_driver.process || start(&the_driver)) return &the_driver;
  pthread_mutex_unlock(&the_driver.lock);
  return NULL;
}

void ethosu_release_driver(struct ethosu_driver *driver) {
  if (driver) pthread_mutex_unlock(&driver->lock);
}

int ethosu_invoke_v3(struct ethosu_driver *driver, const void *commands, int command_bytes, uint64_t *const regions,
                     const size_t *region_bytes, int region_count, void *unused) {
  (void)unused;
  bool is_aligned = command_bytes >= 0 && region_count >= 0;
  for (int index = 0; index < region_count; index++) is_aligned &= regions[index] % 16 == 0;
  if (!driver || !is_aligned) {
    fprintf(stderr, "lowtide: the NPU needs a driver, commands, and regions at multiples of 16 bytes\n");
    return -1;
  }
  if (!driver->process && !start(driver)) return -1;

  int channel = driver->channel;
  bool is_up = send_number(channel, (uint64_t)region_count) && send_block(channel, commands, (size_t)command_bytes);
  for (int index = 0; is_up && index < region_count; index++)
    is_up = send_block(channel, (void *)(uintptr_t)regions[index], region_bytes[index]);
  uint64_t status = 0;
  is_up = is_up && transfer(channel, false, &status, sizeof status);
  for (int index = 1; is_up && !status && index < region_count; index++)
    is_up = transfer(channel, false, (void *)(uintptr_t)regions[index], region_bytes[index]);
  if (!is_up) return give_up(driver);
  return status ? -1 : 0;
}
