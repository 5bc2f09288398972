#include <stdint.h>

void start_counting(void);
uint32_t instructions_counted(void);
