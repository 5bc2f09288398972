/* Reads 8x8 float images from standard input, and prints the digit in each. */
#include <stdio.h>

#include "digits.h"

static _Alignas(64) unsigned char workspace[DIGITS_WORKSPACE_BYTES];

int main(void) {
    float image[DIGITS_INPUT0_ELEMENTS], scores[DIGITS_OUTPUT0_ELEMENTS];
    const void *inputs[] = {image};
    void *outputs[] = {scores};

    while (fread(image, sizeof image, 1, stdin) == 1) {
        digits_run(inputs, outputs, workspace);
        int best = 0;
        for (int digit = 1; digit < DIGITS_OUTPUT0_ELEMENTS; digit++)
            if (scores[digit] > scores[best]) best = digit;
        printf("%d\n", best);
    }
    return 0;
}
