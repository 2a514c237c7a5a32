// Settings for every JavaScript file of the repository. Paths start at its root.
import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["**/target/", "**/.cache/", "**/generated/"] },
  js.configs.recommended,
  { files: ["tests/**", "examples/**"], languageOptions: { globals: globals.node } },
  { files: ["src/**"], languageOptions: { globals: globals.browser } },
];
