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

-- Calls `visit` with each hold or admission of every replica, but for this request's.
local function each_other(kind, own_id, visit)
  for _, holder in ipairs(redis.call('ZRANGE', key('leases'), 0, -1)) do
    local stored = redis.call('HGETALL', key(kind, holder))
    for place = 1, #stored, 2 do
      if stored[place] ~= own_id then
        visit(cjson.decode(stored[place + 1]))
      end
    end
  end
end

-- As `balances_of` would be with this hold in place of the request's present one, less the largest hold.
local function balances_but_largest(id, caps, amount)
  local balances, short = balances_of(caps)
  -- With room for the others' holds and this one's present amount, there is no need to read them all.
  if not short then
    return balances, false
  end
  local largest, rest = {}, {}
  for _, cap in ipairs(caps) do
    largest[cap[1]], rest[cap[1]] = tonumber(amount), 0
  end
  each_other('holds', id, function(hold)
    for _, budget in ipairs(hold.budgets) do
      if largest[budget] then
        rest[budget] = rest[budget] + math.min(largest[budget], tonumber(hold.amount))
        largest[budget] = math.max(largest[budget], tonumber(hold.amount))
      end
    end
  end)
  short = false
  for place, cap in ipairs(caps) do
    balances[place][2] = string.format('%.0f', rest[cap[1]])
    short = short or sum_reaches(balances[place][1], balances[place][2], cap[4])
  end
  return balances, short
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
  -- A dispatch that the request did not use may have left a hold, which must not count against it.
  release_hold(replica, id)
  local balances, short = balances_of(caps)
  if not short then
    steps.put_hold(id, caps, amount)
  end
  return { balances = balances, placed = not short }
end

function steps.balances(caps)
  return { balances = (balances_of(caps)) }
end

-- The ledger's latest figure, which is kept only for a cap that has had provisional spend.
local function stored_key(cap)
  return spent_key(cap) .. ':stored'
end

local function raise(name, amount, cap)
  if not sum_reaches(redis.call('GET', name) or '0', '0', amount) then
    redis.call('SET', name, amount, 'EXAT', cap[3])
  end
end

-- Raises each cap's spend to the ledger's figure, and never lowers it.
function steps.catch_up(spends)
  for _, pair in ipairs(spends) do
    local cap, spent = pair[1], pair[2]
    raise(spent_key(cap), spent, cap)
    if redis.call('EXISTS', stored_key(cap)) == 1 then
      raise(stored_key(cap), spent, cap)
    end
  end
end

function steps.spend_provisionally(id, caps, cost)
  redis.call('HSET', key('provisional', replica), id, cjson.encode({ caps = caps, cost = cost }))
  spend(caps, cost)
  for _, cap in ipairs(caps) do
    redis.call('SET', stored_key(cap), '0', 'NX', 'EXAT', cap[3])
  end
end

function steps.end_provisional(id, is_stored, holder)
  local provisional = pop(key('provisional', holder or replica), id)
  if provisional and not is_stored then
    spend(provisional.caps, '-' .. provisional.cost)
    for _, cap in ipairs(provisional.caps) do
      raise(spent_key(cap), redis.call('GET', stored_key(cap)) or '0', cap)
    end
  end
end

releasers[#releasers + 1] = function(holder)
  for _, id in ipairs(redis.call('HKEYS', key('provisional', holder))) do
    steps.end_provisional(id, false, holder)
  end
  for _, id in ipairs(redis.call('HKEYS', key('holds', holder))) do
    release_hold(holder, id)
  end
end
