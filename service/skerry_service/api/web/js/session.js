// The token. It is kept in the browser's storage, and leaves it only in a header.

const KEY = `skerry.token ${location.pathname}`; // one proxy may front several servers

export const token = () => localStorage.getItem(KEY);

export function signIn(given) {
  localStorage.setItem(KEY, given);
  dispatchEvent(new CustomEvent("session"));
}

export function signOut(why) {
  localStorage.removeItem(KEY);
  dispatchEvent(new CustomEvent("session", { detail: why }));
}

addEventListener("storage", ({ key }) => {
  if (key === KEY) dispatchEvent(new CustomEvent("session")); // another tab has signed in or out
});
