/* Adds noise to a waveform. Sums are made in a fixed order, so every CPU gives the same bits. */

#include <stdint.h>

enum { SUMS = 16, RUN = 4096 };

double mean_square(const float *wave, int64_t samples) {
    double total = 0;
    int64_t at = 0;
    while (at + SUMS <= samples) { /* Short runs in single precision, which is quicker and loses little. */
        float sums[SUMS] = {0};
        for (int64_t end = at + RUN < samples ? at + RUN : samples; at + SUMS <= end; at += SUMS)
            for (int lane = 0; lane < SUMS; lane++) sums[lane] += wave[at + lane] * wave[at + lane];
        for (int lane = 0; lane < SUMS; lane++) total += sums[lane];
    }
    for (; at < samples; at++) total += wave[at] * wave[at];
    return total / samples;
}

/* The noise is repeated if it is the shorter. */
void add_noise(const float *wave, int64_t samples, const float *noise, int64_t length, float gain, float *restrict out) {
    for (int64_t first = 0; first < samples; first += length)
        for (int64_t at = 0, left = samples - first; at < (left < length ? left : length); at++)
            out[first + at] = wave[first + at] + gain * noise[at];
}
