from benchmarks import cpu, gpu

cpu.main()
print()
gpu.main()
