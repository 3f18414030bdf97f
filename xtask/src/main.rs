fn main() -> anyhow::Result<()> {
    xtask::ebpf::install()
}
