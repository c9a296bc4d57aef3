// Light, dark, or as the system has it. A canvas does not follow by itself, hence the event.

const KEY = "skerry.theme";

export function installTheme(select) {
  const announce = () => dispatchEvent(new Event("theme"));
  const apply = () => {
    document.documentElement.dataset.theme = select.value;
    announce();
  };
  select.value = localStorage.getItem(KEY) ?? "auto";
  select.onchange = () => {
    localStorage.setItem(KEY, select.value);
    apply();
  };
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", announce);
  apply();
}
