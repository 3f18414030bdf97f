const globals = require("globals");

module.exports = [
  { ignores: ["target/"] },
  require("@eslint/js").configs.recommended,
  { languageOptions: { globals: globals.browser } },
  { files: ["**/*.cjs"], languageOptions: { globals: globals.node } },
];
