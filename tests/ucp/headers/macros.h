// Applies the function-like macros and the inline functions to edge cases, and prints the results for
// compare.py, which builds this against each tree of headers.

#define SHOW(input, expression) std::cout << #expression " of " << (input) << "\t" << value(expression) << "\n"

static void apply_status_macros() {
    for (long number : {0L, 1L, 4096L, -1L, -39L, -40L, -59L, -60L, -80L, -89L, -90L, -100L, -101L, -4096L}) {
        void *pointer = (void *)number;
        SHOW(number, UCS_PTR_IS_ERR(pointer));
        SHOW(number, UCS_PTR_IS_PTR(pointer));
        SHOW(number, UCS_PTR_STATUS(pointer));
        if (number < UCS_ERR_LAST || number > UCS_INPROGRESS) continue;
        ucs_status_t status = (ucs_status_t)number;
        SHOW(number, UCS_PTR_RAW_STATUS(pointer));
        SHOW(number, UCS_STATUS_PTR(status));
        SHOW(number, UCS_STATUS_IS_ERR(status));
        SHOW(number, UCS_IS_LINK_ERROR(status));
        SHOW(number, UCS_IS_ENDPOINT_ERROR(status));
    }
}

static void apply_processor_macros() {
    for (int cpu : {0, 1, 63, 64, 1023, 1024}) {
        ucs_cpu_set_t set = {{1, 2, 3}};
        UCS_CPU_ZERO(&set);
        UCS_CPU_SET(cpu, &set);
        SHOW(cpu, UCS_CPUELT(cpu));
        SHOW(cpu, UCS_CPUMASK(cpu));
        SHOW(cpu, set.ucs_bits[cpu / 64 % 16]);
        SHOW(cpu, ucs_cpu_is_set(cpu, &set));
        SHOW(cpu, ucs_cpu_set_find_lcs(&set));
        SHOW(cpu, ucs_cpu_set_is_empty(&set));
        UCS_CPU_CLR(cpu, &set);
        SHOW(std::to_string(cpu) + ", removed", ucs_cpu_set_is_empty(&set));
    }
}

static void apply_macros() {
    apply_status_macros();
    apply_processor_macros();
    ucp_dt_iov_t pieces[3];
    for (int n : {0, 1, 8, 63}) {
        SHOW(n, UCS_BIT(n));
        SHOW(n, UCS_MASK(n + 1));
        SHOW(n, UCS_BIT_GET(0x101, n));
        SHOW(n, UCP_VERSION(1, n));
        SHOW(n, UCS_PTR_BYTE_DIFF(pieces, UCS_PTR_BYTE_OFFSET(pieces, -n)));
        SHOW(n, ucs_likely(n) + ucs_unlikely(n));
        SHOW(n, ucp_dt_make_contig(n + 1));
    }
    SHOW("nothing", ucp_dt_make_iov());
    SHOW("nothing", ucp_dt_make_sgl());
    SHOW("three", ucs_static_array_size(pieces));
    SHOW("a piece", ucs_offsetof(ucp_dt_iov_t, length));
    SHOW("the last", ucs_container_of(&pieces[2].length, ucp_dt_iov_t, length) - pieces);
}
