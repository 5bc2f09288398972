/* Says which keyword each second of features holds. On a device, they would come from the microphone. */
#include <stdio.h>

#include "board.h"
#include "net.h"

static const char *const words[NET_OUTPUT0_ELEMENTS] = {"yeah", "no", "why", "ow"};
static _Alignas(64) char workspace[NET_WORKSPACE_BYTES];
static float features[NET_INPUT0_ELEMENTS], shares[NET_OUTPUT0_ELEMENTS];

int main(void) {
    FILE *file = fopen("features.bin", "rb");
    if (!file) return 1;
    while (fread(features, sizeof features, 1, file)) {
        start_counting();
        net_run((const void *[]){features}, (void *[]){shares}, workspace);
        unsigned long instructions = instructions_counted();
        int best = 0;
        for (int word = 1; word < NET_OUTPUT0_ELEMENTS; word++)
            if (shares[word] > shares[best]) best = word;
        printf("Heard \"%s\" (%d%%) in %lu instructions\n", words[best], (int)(100 * shares[best]), instructions);
    }
    return 0;
}
