/* Starts a Cortex-M on QEMU's MPS2 and MPS3 boards. Files and the console are the host's, through semihosting. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "board.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define COPROCESSOR_ACCESS REGISTER(0xE000ED88)
#define SYSTICK_CONTROL REGISTER(0xE000E010)
#define SYSTICK_RELOAD REGISTER(0xE000E014)
#define SYSTICK_VALUE REGISTER(0xE000E018)
#define SYSTICK_MASK 0xFFFFFF
#define KNOWN_TURNS 1000000

extern char stack_top[];
extern int main(void);
extern void initialise_monitor_handles(void);

static uint32_t started, known_ticks;

static uint32_t ticks(void) { return (started - SYSTICK_VALUE) & SYSTICK_MASK; }

void start_counting(void) { started = SYSTICK_VALUE; }

/* With `-icount shift=0`, time passes by one nanosecond for each instruction. */
uint32_t instructions_counted(void) { return (uint64_t)ticks() * 2 * KNOWN_TURNS / known_ticks; }

static void time_known_loop(void) {
    uint32_t turns = KNOWN_TURNS;
    SYSTICK_RELOAD = SYSTICK_MASK;
    SYSTICK_VALUE = 0;
    SYSTICK_CONTROL = 5; /* on, from the core's clock */
    start_counting();
    __asm__ volatile("1: subs %0, #1; bne 1b" : "+r"(turns) : : "cc");
    known_ticks = ticks();
}

/* QEMU loads the data where it belongs, and its memory starts as zeros. */
void reset(void) {
    COPROCESSOR_ACCESS |= 0xF << 20; /* the float unit, and Helium */
    __asm__ volatile("dsb; isb");
    initialise_monitor_handles();
    time_known_loop();
    int status = main();
    fflush(stdout);
    _Exit(status);
}

static void fault(void) {
    puts("the core faulted");
    fflush(stdout);
    _Exit(70);
}

__attribute__((section(".vectors"), used)) static void *const vectors[] = {stack_top, reset, fault, fault};
