"""Writes the parts of /sys, /dev and /proc that discovery reads."""

MIB = 1 << 20


class Sysfs:
    def __init__(self, root):
        self.root = root
        self.amd_cards = 0
        self.write("proc/sys/kernel/random/boot_id", "first-boot")
        self.add_pci(0, vendor=0x8086, driver=None, device_class=0x060000)

    def write(self, path, text=""):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")

    def link(self, path, target):
        link = self.root / path
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(self.root / target)

    def add_pci(self, bus, vendor, driver, device_class=0x030000):
        folder = f"sys/bus/pci/devices/0000:{bus:02x}:00.0"
        self.write(f"{folder}/vendor", f"{vendor:#06x}")
        self.write(f"{folder}/class", f"{device_class:#08x}")
        if driver:
            self.link(f"{folder}/driver", f"sys/bus/pci/drivers/{driver}")
        return folder

    def add_nvidia(self, bus):
        self.add_pci(bus, 0x10DE, "nvidia")
        self.write("dev/nvidiactl")

    def add_amd(self, bus, gfx, total_mib, used_mib=0, uuid="GPU-0", integrated=False, **card):
        folder = self.add_pci(bus, 0x1002, "amdgpu")
        files = {
            "mem_info_vram_total": card.get("vram_mib", total_mib) * MIB,
            "mem_info_vram_used": used_mib * MIB,
            "mem_info_gtt_total": card.get("gtt_mib", 16000) * MIB,
            "mem_info_gtt_used": 20 * MIB,
            "gpu_busy_percent": card.get("utilization", 0),
            "hwmon/hwmon3/temp1_input": card.get("temperature", 40) * 1000,
            "hwmon/hwmon3/power1_average": card.get("milliwatts", 0) * 1000,
        }
        if not integrated:
            files["mem_info_vram_vendor"] = "samsung"
        for name, value in files.items():
            self.write(f"{folder}/{name}", value)

        self.amd_cards += 1
        minor, digits = 127 + self.amd_cards, gfx.split(":")[0].removeprefix("gfx")
        version = int(digits[:-2]) * 10000 + int(digits[-2], 16) * 100 + int(digits[-1], 16)
        nodes = "sys/class/kfd/kfd/topology/nodes"
        self.write(f"{nodes}/0/properties", "cpu_cores_count 16\nsimd_count 0")
        self.write(
            f"{nodes}/{self.amd_cards + 8}/properties",  # 9, 10, ...: sorted as text, they swap
            f"cpu_cores_count 0\nsimd_count 96\ngfx_target_version {version}\n"
            f"drm_render_minor {minor}\nunique_id {int(uuid[4:], 16)}",
        )
        self.link(f"sys/class/drm/renderD{minor}/device", folder)
        self.write(f"dev/dri/renderD{minor}")
        self.write("dev/kfd")
