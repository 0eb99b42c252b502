-- Spend and holds. Amounts travel as text, since Lua's numbers would lose the last digits of large ones.
-- A cap is { the budget's ID, its period and scope, the time at which its spend expires, its limit }.

local held = key('held')

-- An amount's whole GPU-hours and its billionths, each of which a Lua number holds exactly.
local function split(amount)
  return tonumber(amount:sub(1, -10)) or 0, tonumber(amount:sub(-9))
end

local function sum_reaches(first, second, limit)
  local first_high, first_low = split(first)
  local second_high, second_low = split(second)
  local limit_high, limit_low = split(limit)
  return (first_high + second_high - limit_high) * 1e9 + (first_low + second_low - limit_low) >= 0
end

local function spent_key(cap)
  return key('spent', cap[1], cap[2])
end

-- Each cap's spend and holds, and whether any cap has nothing left.
local function balances_of(caps)
  local balances, short = {}, false
  for place, cap in ipairs(caps) do
    local spent, holds = redis.call('GET', spent_key(cap)) or '0', redis.call('HGET', held, cap[1]) or '0'
    balances[place] = { spent, holds }
    short = short or sum_reaches(spent, holds, cap[4])
  end
  return balances, short
end

local function add_held(budgets, sign, amount)
  if amount ~= '0' then
    for _, budget in ipairs(budgets) do
      add(held, budget, sign .. amount)
    end
  end
end

local function release_hold(holder, id)
  local hold = pop(key('holds', holder), id)
  if hold then
    add_held(hold.budgets, '-', hold.amount)
  end
end

local function spend(caps, cost)
  for _, cap in ipairs(caps) do
    -- A correction can be negative, and the count that it corrects may have been lost.
    if redis.call('INCRBY', spent_key(cap), cost) < 0 then
      redis.call('SET', spent_key(cap), '0')
    end
    redis.call('EXPIREAT', spent_key(cap), cap[3])
  end
end

function steps.put_hold(id, caps, amount)
  local budgets = {}
  for place, cap in ipairs(caps) do
    budgets[place] = cap[1]
  end
  release_hold(replica, id)
  redis.call('HSET', key('holds', replica), id, cjson.encode({ budgets = budgets, amount = amount }))
  add_held(budgets, '', amount)
end

function steps.hold(id, caps, amount)
  if opens_in() > 0 then
    return false
  end
  local balances, short = balances_of(caps)
  if not short then
    steps.put_hold(id, caps, amount)
  end
  return { balances = balances, placed = not short }
end

function steps.balances(caps)
  return { balances = (balances_of(caps)) }
end

-- Raises each cap's spend to the ledger's figure, and never lowers it.
function steps.catch_up(spends)
  for _, pair in ipairs(spends) do
    local cap, spent = pair[1], pair[2]
    if not sum_reaches(redis.call('GET', spent_key(cap)) or '0', '0', spent) then
      redis.call('SET', spent_key(cap), spent, 'EXAT', cap[3])
    end
  end
end

releasers[#releasers + 1] = function(holder)
  for _, id in ipairs(redis.call('HKEYS', key('holds', holder))) do
    release_hold(holder, id)
  end
end
