/* A kernel's printf and DumpTensor. The text is kept with the listing, and comes out when the task ends. */
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "kernel.h"

static void __attribute__((format(printf, 1, 2))) append(const char *format, ...) {
    int64_t room = LISTING_TEXT_BYTES - 1 - listing->text_bytes;
    va_list values;
    va_start(values, format);
    int written = room > 1 ? vsnprintf(listing->text + listing->text_bytes, room, format, values) : 0;
    va_end(values);
    if (written > 0) listing->text_bytes += strlen(listing->text + listing->text_bytes);
}

/* End the text since the last call, and list the instruction that prints it. */
static void end_text(int64_t site) {
    int64_t number = add_mark(site, NPUDBG_OP_PRINT, NPUDBG_PIPE_SCALAR, 0);
    if (listing->text_bytes == LISTING_TEXT_BYTES - 1) return;
    listing->text[listing->text_bytes++] = '\0';
    if (number >= 0) row_at(number)[COLUMN_NOTE] = listing->text_count;
    listing->text_count++;
}

/* Print one value. `flags` is the conversion without its length and its letter. */
static void convert(const char *flags, bool is_long, char letter, const npudbg_printed *value) {
    char format[48];
    if (strchr("fFeEgG", letter)) {
        snprintf(format, sizeof format, "%s%c", flags, letter);
        append(format, value->kind == 'f' ? value->real : (double)value->integer);
    } else if (letter == 's') {
        snprintf(format, sizeof format, "%ss", flags);
        append(format, value->kind == 's' && value->integer ? (const char *)value->integer : "(null)");
    } else if (letter == 'p') {
        append("0x%llx", (long long)value->integer);
    } else if (letter == 'c') {
        append("%c", (int)value->integer);
    } else {
        long long integer = value->kind == 'f' ? (long long)value->real : value->integer;
        if (!is_long && integer < 0 && integer >= INT32_MIN && !strchr("di", letter)) integer = (uint32_t)integer;
        snprintf(format, sizeof format, "%sll%c", flags, letter);
        append(format, integer);
    }
}

void npudbg_print(const npudbg_site *place, const char *format, int count, const npudbg_printed *values) {
    int64_t site = site_of(place);
    while (*format) {
        size_t plain = strcspn(format, "%");
        append("%.*s", (int)plain, format);
        format += plain;
        if (!*format) break;
        size_t flag_count = 1 + strspn(format + 1, "-+ #0123456789."), lengths = strspn(format + flag_count, "lhzjt");
        char flags[32], letter = format[flag_count + lengths];
        if (!letter || !strchr("diuxXocspfFeEgG", letter) || count == 0 || flag_count >= sizeof flags) {
            append("%%");
            format += format[1] == '%' ? 2 : 1;
            continue;
        }
        snprintf(flags, sizeof flags, "%.*s", (int)flag_count, format);
        convert(flags, lengths && format[flag_count] != 'h', letter, values++);
        count--;
        format += flag_count + lengths + 1;
    }
    end_text(site);
}

static double half_value(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent ? (fraction + 1024.0) * (1 << exponent) / (1 << 25) : fraction / 16777216.0;
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    return bits & 0x8000 ? -size : size;
}

static void append_element(int dtype, uint64_t bits) {
    union {
        uint64_t bits;
        float single;
        double wide;
    } word = {dtype == NPUDBG_TYPE_BFLOAT16 ? bits << 16 : bits};
    int unused = 64 - 8 * item_bytes(dtype);
    if (dtype == NPUDBG_TYPE_FLOAT16) append("%f", half_value(bits));
    else if (dtype == NPUDBG_TYPE_FLOAT64) append("%f", word.wide);
    else if (dtype == NPUDBG_TYPE_FLOAT32 || dtype == NPUDBG_TYPE_BFLOAT16) append("%f", word.single);
    else if (dtype < NPUDBG_TYPE_UINT8) append("%lld", (long long)(bits << unused) >> unused);
    else append("%llu", (unsigned long long)bits);
}

void npudbg_dump(const npudbg_site *place, const npudbg_operand *tensor, uint32_t tag, int64_t row_length) {
    static const char *const POSITIONS[] = {"UB", "L1", "L0A", "L0B", "L0C", "BIAS", "GM"};
    int64_t site = site_of(place), count = tensor->shape[0], item = item_bytes(tensor->dtype);
    int space = npudbg_space_of(tensor->buffer);
    if (!has_space(space) || !listing->has_values) return;
    npudbg_barrier(place, NPUDBG_PIPE_SCALAR);
    char *bytes = (char *)tensor->offset;
    int64_t address = tensor->offset;
    if (tensor->buffer == NPUDBG_GLOBAL) {
        /* A dump is no part of the kernel's work, so it is listed as an access to nothing, which the checks pass over.
         */
        int buffer = global_buffer(tensor->base);
        add_row(site, NPUDBG_OP_SCALAR_CODE, NPUDBG_PIPE_SCALAR, 0);
        if (count) reach_global(buffer, address, count * item, false);
    } else {
        bytes = npudbg_pointer_to(tensor->buffer) + tensor->offset;
        address = bytes - (core->chip + space * LISTING_SPACE_BYTES);
        if (address < 0 || address + count * item > npudbg_capacity(space))
            stop_kernel(site, LISTING_MISUSE, "asks for %lld elements, which run past the end of %s", (long long)count,
                        POSITIONS[space]);
    }
    run_pending();
    append("DumpTensor: desc=%u, addr=%llx, data_type=%s, position=%s, dump_size=%lld\n[", tag, (long long)address,
           listing->type_names[tensor->dtype], POSITIONS[space], (long long)count);
    for (int64_t at = 0; at < count; at++) {
        uint64_t bits = 0;
        memcpy(&bits, bytes + at * item, item);
        append("%s", at == 0 ? (row_length ? "[" : "") : row_length && at % row_length == 0 ? "],\n[" : ", ");
        append_element(tensor->dtype, bits);
    }
    append("%s\n", row_length && count ? "]]" : "]");
    end_text(site);
    spend(64 * count, 0);
}

/* Put a finished kernel's text among the program's own. */
EXPORTED void npudbg_say(const char *text, bool flushes) {
    fputs(text, stdout);
    if (flushes) fflush(stdout);
}
